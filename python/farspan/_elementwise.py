"""Collective operations in which NumPy computes each rank's own block."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _array, _create, _einsum, _patch


def copy_into(target: _array.Array, source: _array.Array | _patch.Patch | NDArray[Any]) -> _array.Array:
    """Collective. Fills `target`, which is new, with `source`."""
    with target._exclusively("copy", _arrays([source])):
        local = target.local
        block = _block(source, target, local if source.dtype == target.dtype else None)
        if block is not local:
            local[...] = block
    return target


def apply(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """Collective. `ufunc(*inputs, **options)`."""
    outs = options.pop("out", ())
    if ufunc is np.matmul and not options:
        return _einsum.matmul(inputs[0], inputs[1], out=outs[0] if outs else None)
    if ufunc.signature or "where" in options or outs and (ufunc.nout > 1 or not _arrays(outs)):
        return NotImplemented
    # Python's numbers stay as they are, since they do not widen the result.
    kept = _array.Array, _patch.Patch, int, float, complex
    operands = [operand if isinstance(operand, kept) else np.asarray(operand) for operand in inputs]
    shape = np.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in (*operands, *outs)))
    if outs and outs[0].shape != shape:
        raise ValueError(f"non-broadcastable output of shape {outs[0].shape} for a result of shape {shape}")
    # NumPy finds the dtypes, or raises on all ranks alike, before any has begun.
    samples = [np.empty(0, x.dtype) if hasattr(x, "dtype") else x for x in operands]
    results = ufunc(
        *samples, out=tuple(np.empty(0, x.dtype) for x in outs) or (None,) * ufunc.nout, **options
    )
    arrays = _arrays(operands)
    if not outs:
        like = next((x for x in operands if isinstance(x, _array.Array) and x.shape == shape), None)
        outs = [
            _create.zeros(shape, r.dtype, team=arrays[0].team)
            if like is None
            else _create.zeros_like(like, r.dtype)
            for r in (results if ufunc.nout > 1 else [results])
        ]
    target = outs[0]
    with target._exclusively(ufunc.__name__, arrays):
        blocks = [_block(x, target) if hasattr(x, "shape") else x for x in operands]
        if any(
            x is not target and _arrays([x]) and _arrays([x])[0]._storage is target._storage for x in operands
        ):
            # As in `a += a.T`, other ranks are reading what this one is about to change.
            target._meet(ufunc.__name__, arrays)
        ufunc(*blocks, out=tuple(out.local for out in outs), **options)
    return tuple(outs) if ufunc.nout > 1 else target


def reduce(a: _array.Array, ufunc: np.ufunc, axis: None, out: None, dtype: Any = None) -> Any:
    """Collective. `ufunc.reduce` of all elements."""
    _check_whole(axis, out)
    a._meet(ufunc.__name__, ())
    local = a.local
    mine = [ufunc.reduce(local, None, dtype)] if local.size else []
    partials = [partial for each in a.team.allgather(mine) for partial in each]
    return ufunc.reduce(np.array(partials) if partials else np.empty(0, a.dtype), None, dtype)


def locate(a: _array.Array, choose: Callable[[Any], Any], axis: None, out: None) -> int:
    """Collective. The flat index that `choose`, such as `numpy.argmax`, gives for the whole array."""
    _check_whole(axis, out)
    a._meet(choose.__name__, ())
    local, mine = a.local, []
    if local.size:
        place = np.unravel_index(choose(local), local.shape)
        own = zip(a.local_index, place, strict=True)
        index = [part.start + at if isinstance(part, slice) else part.flat[at] for part, at in own]
        mine = [(int(np.ravel_multi_index(index, a.shape)), local[place])]
    best = sorted(candidate for each in a.team.allgather(mine) for candidate in each)
    return int(best[choose([value for _, value in best])][0])


def _check_whole(axis: None, out: None) -> None:
    if axis is not None or out is not None:
        raise TypeError("a distributed array reduces only as a whole; farspan.einsum sums along axes")


def _arrays(operands: Sequence[Any]) -> list[_array.Array]:
    """The distributed arrays among `operands`, and those of the patches."""
    arrays = (operand.array if isinstance(operand, _patch.Patch) else operand for operand in operands)
    return [array for array in arrays if isinstance(array, _array.Array)]


def _block(source: Any, target: _array.Array, into: NDArray[Any] | None = None) -> Any:
    """What broadcasting pairs with this rank's block of `target`. If it has to be fetched, it goes
    `into` that array, when one is given."""
    if not _arrays([source]):
        return np.broadcast_to(source, target.shape)[target.local_index]
    if isinstance(source, _array.Array) and source._own_slices == target._own_slices:
        return source.local
    patch, added = source.patch(), target.ndim - len(source.shape)
    lengths, slices = list(target.local.shape[added:]), target._own_slices[added:]
    for axis, length in enumerate(patch.shape):
        if length != target.shape[added + axis]:
            lengths[axis], slices[axis] = 1, [(slice(None), slice(None))]
    block = np.empty(lengths, patch.dtype) if into is None else into
    futures = []
    for pairs in itertools.product(*slices):
        theirs = tuple(pair[0] for pair in pairs)
        ours: Any = (*(pair[1] for pair in pairs), ...)
        futures.append(patch.array.get_async(patch.patch(theirs).key, out=block[ours]))
    for future in futures:
        future.result()
    return block
