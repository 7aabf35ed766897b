"""Converting what a program writes to an array's dtype and shape, by NumPy's rules."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._index import Key, Selection, Shape, stand_in

NUMBERS = (int, float, complex, np.number, np.bool_)


def assigned(values: Any, dtype: np.dtype[Any], selection: Selection) -> NDArray[Any]:
    """`values` as `array[key] = values` converts them, which differs with the kind of index."""
    if selection.is_scalar:
        return element(values, dtype)
    if selection.is_advanced or isinstance(values, np.ndarray):
        return np.asarray(values, dtype)
    if isinstance(values, NUMBERS):
        return element(values, dtype)
    converted = np.asarray(values, dtype)
    if isinstance(values, (list, tuple)) and converted.ndim > len(selection.shape):
        np.empty((1,) * len(selection.shape), dtype)[...] = values
    return converted


def element(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`value` as an assignment to one element converts it."""
    converted = np.empty((), dtype)
    converted[()] = value
    return converted


def added(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`values` as `array += values` converts them: floats do not go into integers."""
    if type(values) in (int, float, complex):
        converted = np.empty((), dtype)
        np.copyto(converted, values, casting="same_kind")
        return converted
    return np.asarray(values).astype(dtype, casting="same_kind", copy=False)


def factor(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`value` as a scale for elements of `dtype`."""
    converted = element(value, dtype) if type(value) is int and value in (0, 1) else added(value, dtype)
    if converted.ndim:
        raise TypeError(f"a scale is one number, not an array of shape {converted.shape}")
    return converted


def broadcast(values: NDArray[Any], key: Key, shape: Shape, selection: Selection) -> NDArray[Any]:
    """`values` in the shape of `selection`, which `key` makes in an array of `shape`."""
    extra = values.ndim - len(selection.shape)
    try:
        if extra <= 0:
            return np.broadcast_to(values, selection.shape)
    except ValueError:
        pass
    # NumPy says what is wrong, and which leading axes of length 1 it allows.
    stand_in(shape)[key] = stand_in(values.shape)
    if 0 in selection.shape:
        return np.empty(selection.shape, values.dtype)
    return np.broadcast_to(values.reshape(values.shape[extra:]), selection.shape)
