"""NumPy's .npy files."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _array, _core, _create

if TYPE_CHECKING:
    from ._team import Team


def load(
    file: str | os.PathLike[str],
    *,
    team: Team | None = None,
    distribution: _create.Distribution | None = None,
) -> _array.Array:
    """Collective. The array in a .npy file, of which each rank reads only its own elements.

    All members must see the same file. If one cannot read it, all get the same exception.
    """
    team, distribution = _create.placement(team, distribution)
    path = os.fsdecode(file)
    dtype = team.broadcast(_dtype_of(path) if team.rank == 0 else None)
    if dtype.kind == "b":
        # The library has no booleans, so NumPy reads them.
        return _create.array(np.load(path, mmap_mode="r"), team=team, distribution=distribution)
    return _array.Array(_core.Storage.load(team._core, path, dtype, distribution), team, distribution)


def _dtype_of(path: str) -> np.dtype[Any]:
    """The file's dtype. If there is none that an array can have, the library's reader says why."""
    with contextlib.suppress(Exception):
        # Opening a pipe could wait for ever.
        if os.path.isfile(path):
            with open(path, "rb") as file:
                is_first_version = np.lib.format.read_magic(file) == (1, 0)
                read: Any = np.lib.format.read_array_header_2_0
                read = np.lib.format.read_array_header_1_0 if is_first_version else read
                dtype: np.dtype[Any] = read(file)[2].newbyteorder("=")
            if dtype.kind in "biufc" and dtype.char not in "gG":
                return dtype
    return np.dtype(float)


def save(file: str | os.PathLike[str], a: _array.Array) -> None:
    """Collective. Writes a .npy file, whose name gets that ending if it lacks it, as in NumPy.

    Each rank writes its own elements, so all must see the same directory. An old file is replaced
    only by a complete new one. If one member fails, all get the same exception.
    """
    if not isinstance(a, _array.Array):
        raise TypeError(f"save takes a distributed array, not {type(a).__name__}: use numpy.save")
    path = os.fsdecode(file).removesuffix(".npy") + ".npy"
    if a._axes != tuple(range(a.ndim)):
        a = _create.array(a)
    if a.dtype.kind != "b":
        return a._storage.save(path)
    # The library writes booleans as bytes, and the header is then put right.
    path, failure = os.path.realpath(path), None
    partial = f"{path}.partial"
    a._storage.save(partial)
    if a.team.rank == 0:
        try:
            with open(partial, "r+b") as written:
                written.seek(written.read(64).index(b"|u1"))
                written.write(b"|b1")
            os.replace(partial, path)
        except OSError as error:
            failure = error
    if failure := a.team.broadcast(failure):
        raise failure
