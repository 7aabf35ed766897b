"""Distributed NumPy arrays, which any rank reads and writes without the owners' help.

    world = farspan.init()
    a = farspan.zeros((1000, 1000))
    a.accumulate(np.s_[:10, ::2], np.ones((10, 500)), scale=0.5)
    world.barrier()
    print(a[0, :4])

Start the ranks with `python -m farspan -n 4 script.py`, or with mpirun and mpi4py. A call is
*collective* if its documentation says so: all members of the team make it, in the same order.
"""

from . import _core, linalg
from ._array import Array
from ._core import Error, MismatchError
from ._create import Distribution, array, full, ones, zeros, zeros_like
from ._einsum import einsum, matmul
from ._files import load, save
from ._future import Future
from ._job import finalize, init
from ._patch import Patch
from ._sync import Counter, Lock
from ._team import Team

__version__ = _core.VERSION

__all__ = [
    "Array",
    "Counter",
    "Distribution",
    "Error",
    "Future",
    "Lock",
    "MismatchError",
    "Patch",
    "Team",
    "array",
    "einsum",
    "finalize",
    "full",
    "init",
    "linalg",
    "load",
    "matmul",
    "ones",
    "save",
    "zeros",
    "zeros_like",
]
