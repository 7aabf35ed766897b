"""The PySCF example."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fock.py"
WATER = Path(__file__).parents[3] / "examples" / "scf" / "molecules" / "water.xyz"


@pytest.mark.parametrize(("ranks_per_node", "arguments"), [("3", []), ("2", [WATER, "--basis", "sto-3g"])])
def test_the_energy_is_pyscfs(monkeypatch, ranks_per_node, arguments):
    monkeypatch.setenv("FARSPAN_RANKS_PER_NODE", ranks_per_node)
    command = [sys.executable, "-m", "farspan", "-n", "3", EXAMPLE, *arguments]
    lines = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, timeout=120, check=True
    ).stdout.splitlines()
    ours, theirs = (float(line.split("=")[1]) for line in lines[-2:])
    assert "3 ranks" in lines[0]
    assert ours == pytest.approx(theirs, abs=1e-8, rel=0)
    # NWChem's energy, with its own rounding of the basis set.
    assert not arguments or ours == pytest.approx(-74.963023129, abs=1e-6, rel=0)
