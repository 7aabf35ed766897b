"""Hartree-Fock with PySCF, whose Fock matrix is built across ranks.

    pip install pyscf
    python -m farspan -n 4 fock.py [FILE.xyz] [--basis cc-pvdz]

The density and the Fock matrix are distributed. A task is a pair of atoms, which a shared counter
deals out. A rank gets the density tiles that its task needs, and accumulates what it computes.
"""

import argparse
import itertools
import sys
from typing import Any

import numpy as np
from pyscf import gto, scf

import farspan

WATER = "O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 -0.7572 -0.4692"


class TwoElectronPart:
    """J - K/2 for a density, as PySCF's `get_veff`. Calling it is collective."""

    def __init__(self, world: farspan.Team, molecule: Any) -> None:
        self.molecule, self.counter = molecule, world.counter()
        self.atoms = [
            ((first, end), slice(*functions)) for first, end, *functions in molecule.aoslice_by_atom()
        ]
        self.pairs = list(itertools.combinations_with_replacement(self.atoms, 2))
        self.tasks_done = 0

    def __call__(self, _molecule: Any, density: Any, *_earlier: Any) -> Any:
        # Each rank has iterated on its own, so rank 0's density stands for all.
        distributed = farspan.array(density, root=0)
        fock = farspan.zeros_like(distributed)
        self.counter.reset()
        while (task := next(self.counter)) < len(self.pairs):
            self.add_pair(task, distributed, fock)
            self.tasks_done += 1
        fock += fock.T
        return fock[...]

    def add_pair(self, task: int, density: farspan.Array, fock: farspan.Array) -> None:
        """Adds the integrals (ij|kl) of this pair ij and each pair kl up to it. By their eightfold
        symmetry they stand for all others, once the matrix has been added to its transpose."""
        shells_i, i = self.pairs[task][0]
        shells_j, j = self.pairs[task][1]
        for (shells_k, k), (shells_l, m) in self.pairs[: task + 1]:
            # Each term is the tile that it adds to, the tile of the density, and its factor.
            terms = {
                "ijkl,kl->ij": ((i, j), (k, m), 2.0),
                "ijkl,ij->kl": ((k, m), (i, j), 2.0),
                "ijkl,jl->ik": ((i, k), (j, m), -0.5),
                "ijkl,jk->il": ((i, m), (j, k), -0.5),
                "ijkl,il->jk": ((j, k), (i, m), -0.5),
                "ijkl,ik->jl": ((j, m), (i, k), -0.5),
            }
            # The tiles travel while the integrals are computed.
            tiles = [density.get_async(source) for _, source, _ in terms.values()]
            integrals = self.molecule.intor("int2e", shls_slice=shells_i + shells_j + shells_k + shells_l)
            weight = 0.5 ** ((i == j) + (k == m) + ((i, j) == (k, m)))
            for (pattern, (target, _, factor)), tile in zip(terms.items(), tiles, strict=True):
                fock.accumulate(target, np.einsum(pattern, integrals, tile.result()), scale=weight * factor)


def main() -> None:
    parser = argparse.ArgumentParser(description="Hartree-Fock with a distributed Fock matrix.")
    parser.add_argument("geometry", nargs="?", type=argparse.FileType(), help="an .xyz file; default: water")
    parser.add_argument("--basis", default="cc-pvdz")
    arguments = parser.parse_args()
    world = farspan.init()
    molecule = gto.M(
        atom=arguments.geometry.name if arguments.geometry else WATER, basis=arguments.basis, verbose=0
    )

    ours, build = scf.RHF(molecule), TwoElectronPart(world, molecule)
    ours.get_veff, ours.chkfile = build, None
    # All ranks must stop after the same iteration.
    ours.check_convergence = lambda state: world.broadcast(state["norm_gorb"] < 1e-7)
    energy, tasks = ours.kernel(), world.allgather(build.tasks_done)

    if world.rank == 0:
        reference = scf.RHF(molecule).run(conv_tol=1e-11).e_tot
        print(f"{molecule.nao} basis functions on {world.size} ranks, which did {tasks} tasks")
        print(f"Total SCF energy = {energy:.10f}")
        print(f"PySCF's own      = {reference:.10f}")
        if not ours.converged or abs(energy - reference) > 1e-8:
            sys.exit("the energies differ")


if __name__ == "__main__":
    main()
