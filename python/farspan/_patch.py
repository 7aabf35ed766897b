"""Parts of arrays, as operands of linear algebra."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ._index import Key, Shape, as_tuple, expand, stand_in

if TYPE_CHECKING:
    from ._array import Array


class Patch:
    """A part of an array that stays where it is. `Array.patch` makes one.

    `einsum`, `matmul`, `array` and `linalg` take it in place of an array, and as `out`.
    """

    def __init__(self, array: Array, indices: tuple[int | range, ...]) -> None:
        self._array, self._indices = array, indices

    def __repr__(self) -> str:
        return f"{self.array!r}.patch({self.key})"

    @property
    def array(self) -> Array:
        """The array of which it is a part."""
        return self._array

    @property
    def key(self) -> tuple[int | slice, ...]:
        """Its index in `array`."""
        return tuple(_as_slice(axis) if isinstance(axis, range) else axis for axis in self._indices)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return tuple(len(axis) for axis in self._indices if isinstance(axis, range))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return self.array.dtype

    def patch(self, key: Key = ...) -> Patch:
        """A part of this part. `key` has only integers, slices and `...`."""
        stand_in(self.shape)[as_tuple(key)]
        entries = [entry for entry in expand(key, len(self.shape)) if entry is not ...]
        if not all(isinstance(entry, (int, slice)) for entry in entries):
            raise IndexError(f"a patch is made of integers and slices, not {key!r}")
        chosen = iter(entries)
        return Patch(self.array, tuple(n[next(chosen)] if isinstance(n, range) else n for n in self._indices))


def _as_slice(indices: range) -> slice:
    if len(indices) <= 1:
        return slice(indices[0], indices[0] + 1) if indices else slice(0, 0)
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)
