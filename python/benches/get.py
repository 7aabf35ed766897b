"""Gets from another rank of the node, beside NumPy's slice and copy, and mpi4py's windows.

    mpirun -n 2 python get.py

Rank 0 sweeps the tiles of rank 1's block of 1024 x 1024 doubles. Each figure is the best of several
batches, in microseconds, and the contenders' batches alternate. Every contender's values are checked.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

import farspan

SIDE, BATCHES = 1024, 25
# Takes the slices of each tile, and returns the last tile.
Sweep = Callable[[list[tuple[slice, slice]]], Any]


def contenders(model: Any, a: farspan.Array, window: MPI.Win, side: int) -> dict[str, Sweep]:
    out = np.empty((side, side))
    # MPI gets its best case: one committed type for all tiles, and a lock that is already held.
    subarray = MPI.DOUBLE.Create_subarray(model.shape, out.shape, (0, 0)).Commit()

    def numpy(tiles: list[tuple[slice, slice]]) -> Any:
        for key in tiles:
            tile = model[key].copy()
        return tile

    def ours(tiles: list[tuple[slice, slice]]) -> Any:
        for key in tiles:
            tile = a[key]
        return tile

    def ours_into(tiles: list[tuple[slice, slice]]) -> Any:
        for key in tiles:
            a.get(key, out)
        return out

    def mpi(tiles: list[tuple[slice, slice]], reuses: bool = False) -> Any:
        for rows, columns in tiles:
            tile = out if reuses else np.empty((side, side))
            window.Get(tile, 1, (rows.start * SIDE + columns.start, 1, subarray))
            window.Flush_local(1)
        return tile

    return {
        "NumPy": numpy,
        "farspan": ours,
        "mpi4py": mpi,
        "farspan, out=": ours_into,
        "mpi4py, reused buffer": lambda tiles: mpi(tiles, True),
    }


def measure(model: Any, sweeps: dict[str, Sweep], side: int) -> dict[str, float]:
    cuts = [slice(start, start + side) for start in range(0, SIDE, side)]
    tiles = [(rows, columns) for rows in cuts for columns in cuts] * max(1, side // 32)
    best = dict.fromkeys(sweeps, np.inf)
    for batch in range(BATCHES):
        for turn, (name, sweep) in enumerate(sweeps.items()):
            # Each ends on another tile, so a stale buffer cannot pass the check.
            order = [*tiles, tiles[(batch + turn) % len(tiles)]]
            started = time.perf_counter()
            last = sweep(order)
            best[name] = min(best[name], (time.perf_counter() - started) / len(order) * 1e6)
            np.testing.assert_array_equal(last, model[order[-1]])
    return best


def main() -> None:
    world = farspan.init(comm=MPI.COMM_WORLD)
    if world.size != 2 or world.node_of(1) != 0:
        world.abort("run this on two ranks of one node")
    model = np.random.default_rng(0).random((SIDE, SIDE))
    a = farspan.array(model, distribution=farspan.Distribution(lengths=[[0, SIDE], [SIDE]]))
    window = MPI.Win.Allocate(model.nbytes, model.itemsize, comm=MPI.COMM_WORLD)
    window.tomemory()[:] = model.tobytes()
    window.Lock_all()
    world.barrier()
    if world.rank == 0:
        print(f"NumPy {np.__version__}, {MPI.get_vendor()}")
        for side in 8, 64, 512:
            times = measure(model, contenders(model, a, window, side), side)
            for name, microseconds in times.items():
                print(
                    f"{side:3} x {side:<3} {name:22} {microseconds:8.3f} us {microseconds / times['NumPy']:6.2f} x NumPy"
                )
    # Rank 1 waits inside MPI, in case that needs its help.
    MPI.COMM_WORLD.Barrier()
    window.Unlock_all()
    window.Free()


if __name__ == "__main__":
    main()
