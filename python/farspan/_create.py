"""Making arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _array, _core, _elementwise, _job, _patch
from ._index import stand_in

if TYPE_CHECKING:
    from ._team import Team


@dataclass(frozen=True, kw_only=True)
class Distribution:
    """Who owns what. Each axis is cut into parts, and the ranks take their combinations in row-major
    order. By default the blocks are even, and as near to cubes as the number of ranks allows.

    `parts` is the number of parts of each axis. `lengths` lists the lengths of each axis' blocks.
    `cyclic` is the shape of blocks that are dealt in turn, as in ScaLAPACK.
    """

    parts: Sequence[int] | None = None
    lengths: Sequence[Sequence[int]] | None = None
    cyclic: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.lengths is not None and self.cyclic is not None:
            raise ValueError("a distribution has either lengths or cyclic blocks")
        if self.lengths is not None:
            object.__setattr__(self, "lengths", tuple(_counts(axis) for axis in self.lengths))
        for name in "parts", "cyclic":
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _counts(given))


def _counts(given: Sequence[int]) -> tuple[int, ...]:
    counts = tuple(map(operator.index, given))
    if min(counts, default=0) < 0:
        raise ValueError(f"a distribution cannot have negative numbers, as {counts} has")
    return counts


def placement(team: Team | None, distribution: Distribution | None) -> tuple[Team, Distribution]:
    """The two arguments, or their defaults."""
    if not isinstance(distribution, Distribution | None):
        raise TypeError(f"distribution must be a farspan.Distribution, not {type(distribution).__name__}")
    return team or _job.init(), distribution or Distribution()


def zeros(
    shape: int | Sequence[int],
    dtype: DTypeLike = float,
    *,
    team: Team | None = None,
    distribution: Distribution | None = None,
) -> _array.Array:
    """Collective. An array of zeros on `team`, which by default is the world.

    If a node cannot hold its share, every member gets `MemoryError`.
    """
    team, distribution = placement(team, distribution)
    storage = _core.Storage.zeros(team._core, stand_in(shape).shape, np.dtype(dtype), distribution)
    return _array.Array(storage, team, distribution)


def zeros_like(a: _array.Array, dtype: DTypeLike | None = None) -> _array.Array:
    """Collective. An array of zeros with the shape, team and distribution of `a`."""
    stored_shape = a.transpose(np.argsort(a._axes)).shape
    stored = zeros(
        stored_shape, a.dtype if dtype is None else dtype, team=a.team, distribution=a._distribution
    )
    return stored.transpose(a._axes)


def ones(
    shape: int | Sequence[int],
    dtype: DTypeLike = float,
    *,
    team: Team | None = None,
    distribution: Distribution | None = None,
) -> _array.Array:
    """Collective. As `zeros`, with ones."""
    return full(shape, 1, dtype, team=team, distribution=distribution)


def full(
    shape: int | Sequence[int],
    fill_value: Any,
    dtype: DTypeLike | None = None,
    *,
    team: Team | None = None,
    distribution: Distribution | None = None,
) -> _array.Array:
    """Collective. As `zeros`, with `fill_value`, whose dtype is the default."""
    values = np.broadcast_to(np.asarray(fill_value, dtype), shape)
    return array(values, team=team, distribution=distribution)


def array(
    values: ArrayLike | _patch.Patch | None,
    dtype: DTypeLike | None = None,
    *,
    root: int | None = None,
    team: Team | None = None,
    distribution: Distribution | None = None,
) -> _array.Array:
    """Collective. A distributed copy of `values`.

    All members give the same values, of which each copies its own block. With `root`, only that
    member's values count. They may also be a distributed array or a patch, to redistribute it.
    """
    source: Any
    if isinstance(values, (_array.Array, _patch.Patch)):
        source = values.patch()
        team = team or source.array.team
    elif root is not None:
        return _from_root(values, dtype, root, *placement(team, distribution))
    else:
        source = values if isinstance(values, np.ndarray) else np.asarray(values, dtype)
    result = zeros(source.shape, _native(source, dtype), team=team, distribution=distribution)
    return _elementwise.copy_into(result, source)


def _native(source: Any, dtype: DTypeLike | None) -> Any:
    return source.dtype.newbyteorder("=") if dtype is None else dtype


def _from_root(
    values: Any, dtype: DTypeLike | None, root: int, team: Team, distribution: Distribution
) -> _array.Array:
    source = np.asarray(values if team.rank == root else (), dtype)
    shape, dtype = team.broadcast((source.shape, _native(source, dtype)), root)
    result = zeros(shape, dtype, team=team, distribution=distribution)
    with result._exclusively("array"):
        if team.rank == root:
            result[...] = source
    return result
