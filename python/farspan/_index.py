"""NumPy's indices in full, and the transfers that each kind needs.

The extension module reads basic indices itself. Whatever it declines comes here, where NumPy checks
it, so that shapes and errors are NumPy's own.
"""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core

Key = Any
Shape = tuple[int, ...]
# Whether it is a get, the bytes of an accumulate's scale, and whether it blocks.
Operation = tuple[bool, bytes | None, bool]

# Where each entry of the index arrays selects at least this many elements, as a patch, they are
# moved by a transfer for each entry. That takes as long to start as listing this many does.
PATCH_ELEMENTS = 128


def stand_in(shape: Any) -> NDArray[Any]:
    """An array of `shape` that takes no memory, on which NumPy can try an index."""
    return np.empty(shape, dtype=[])


def as_tuple(key: Key) -> tuple[Any, ...]:
    """The same index. In this form a stand-in does not take a string for the name of a field."""
    return key if isinstance(key, tuple) else (key,)


def expand(key: Key, ndim: int) -> list[Any]:
    """The entries of a valid `key`, with slices after its `...`, so that they name every axis.

    They are None, `...`, slices, integers, and arrays of integers or booleans.
    """
    entries = [_entry(entry) for entry in as_tuple(key)]
    if not any(entry is ... for entry in entries):
        entries.append(...)
    named = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
    after = 1 + next(at for at, entry in enumerate(entries) if entry is ...)
    return entries[:after] + [slice(None)] * (ndim - named) + entries[after:]


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if not isinstance(entry, (bool, np.bool_, np.ndarray)) and hasattr(entry, "__index__"):
        return operator.index(entry)
    array = np.asarray(entry)
    if array.dtype == bool:
        return array
    return array.astype(np.intp, copy=False) if array.ndim else int(array)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, np.ndarray) and entry.dtype == bool


class Selection:
    """What `key` selects in an array of `shape`."""

    def __init__(self, key: Key, shape: Shape) -> None:
        result = stand_in(shape)[as_tuple(key)]
        self.shape: Shape = result.shape
        self.is_scalar = not isinstance(result, np.ndarray)
        entries = expand(key, len(shape))
        self.is_advanced = any(isinstance(entry, np.ndarray) for entry in entries)
        self._lengths = shape
        # For each axis of the array: a slice, an integer, or an array of integers.
        self.entries: list[Any] = []
        # The result's axes in the order of the entries: None for a new one, False for a slice's,
        # and True for each entry that takes part in broadcasting. `...` keeps such entries apart.
        kinds: list[Any] = []
        for entry in entries:
            if _is_mask(entry):
                self.entries += entry.nonzero() if entry.ndim else ()
            elif entry is not None and entry is not ...:
                self.entries.append(entry)
            if entry is None or entry is ... or isinstance(entry, slice):
                kinds.append(False if isinstance(entry, slice) else entry)
            elif self.is_advanced:
                kinds.append(True)
        self._place_axes(kinds)

    def _place_axes(self, kinds: list[Any]) -> None:
        """Finds the result's axes of the index arrays, of the slices, and of the new axes."""
        arrays = [at for at, kind in enumerate(kinds) if kind is True]
        others = [kind for kind in kinds if kind is None or kind is False]
        # The broadcast axes take the place of neighbouring index arrays, and else come first.
        are_neighbours = arrays and arrays[-1] - arrays[0] == len(arrays) - 1
        start = sum(kind is not ... for kind in kinds[: arrays[0]]) if are_neighbours else 0
        axes = others[:start] + [True] * (len(self.shape) - len(others)) + others[start:]
        self._listed, self._sliced, self._new = (
            [axis for axis, found in enumerate(axes) if found is kind] for kind in (True, False, None)
        )

    def move(self, array: _core.View, operation: Operation, values: NDArray[Any]) -> list[_core.InFlight]:
        """Moves `values`, which has the result's shape and the array's dtype."""
        if values.size == 0:
            return []
        values = values.transpose(self._listed + self._sliced + self._new)[(...,) + (0,) * len(self._new)]
        if not self.is_advanced:
            return [_move_patch(array, operation, self.entries, values)]
        if math.prod(values.shape[len(self._listed) :]) >= PATCH_ELEMENTS:
            return self._move_patches(array, operation, values)
        return [array._move_elements(operation, self._coordinates(values.shape), values)]

    def _coordinates(self, shape: Shape) -> list[NDArray[np.intp]]:
        """For each axis of the array, the index of every element that is selected."""
        coordinates, later_slices = [], len(self._sliced)
        for entry, length in zip(self.entries, self._lengths, strict=True):
            if isinstance(entry, slice):
                later_slices -= 1
                indices, later = np.fromiter(range(length)[entry], np.intp), later_slices
            else:
                indices, later = np.asarray(entry, np.intp), len(self._sliced)
            coordinates.append(np.broadcast_to(indices.reshape(indices.shape + (1,) * later), shape))
        return coordinates

    def _move_patches(
        self, array: _core.View, operation: Operation, values: NDArray[Any]
    ) -> list[_core.InFlight]:
        is_get, scale, blocks = operation
        shape = values.shape[: len(self._listed)]
        axes = [axis for axis, entry in enumerate(self.entries) if not isinstance(entry, slice)]
        lists = [np.broadcast_to(self.entries[axis], shape).ravel() % self._lengths[axis] for axis in axes]
        points = zip(*(part.tolist() for part in lists), strict=True) if lists else [()]
        patches = list(zip(points, np.ndindex(shape), strict=True))
        if not is_get and scale is None:
            # Transfers that are under way together have no order, but the last value must win.
            patches = list(dict(patches).items())
        key, transfers = list(self.entries), []
        for point, place in patches:
            for axis, index in zip(axes, point, strict=True):
                key[axis] = index
            transfers.append(_move_patch(array, (is_get, scale, False), key, values[place]))
        for transfer in transfers if blocks else ():
            transfer.wait()
        return transfers


def _move_patch(
    array: _core.View, operation: Operation, key: list[Any], values: NDArray[Any]
) -> _core.InFlight:
    transfer = array._move_patch(operation, tuple(key), values)
    if transfer is None:
        raise RuntimeError("the index or the values changed while they were in use")
    return transfer
