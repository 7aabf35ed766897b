"""The distributed array."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _core, _create, _elementwise, _patch, _values
from ._future import Future
from ._index import Key, Selection, stand_in

if TYPE_CHECKING:
    from ._team import Team


class Array(_core.View, NDArrayOperatorsMixin):
    """An array of 1 to 7 axes whose elements are spread over a team. `zeros` makes one.

    Indexing is not collective, and follows NumPy, except that `a[key]` is always a copy. So
    `a[key] += x` is a get and a put: where ranks may overlap, use `accumulate`. A rank sees its own
    writes at once, and other ranks see them after a barrier, a fence or an unlock.

    Arithmetic, `@`, ufuncs and reductions are collective. They see all earlier writes of all members,
    and every rank sees their result on return.
    """

    _team: Team
    _distribution: _create.Distribution

    def __new__(
        cls,
        storage: _core.Storage,
        team: Team,
        distribution: _create.Distribution,
        axes: Sequence[int] | None = None,
    ) -> Array:
        array = super().__new__(cls, storage, axes)
        array._team, array._distribution = team, distribution
        return array

    def __repr__(self) -> str:
        return f"farspan.Array(shape={self.shape}, dtype={self.dtype}, ranks={self.team.size})"

    @property
    def team(self) -> Team:
        """The team that holds it."""
        return self._team

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return self._storage.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, on all ranks together."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of its elements, on all ranks together."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self[...] if self.size == 1 else stand_in(self.shape))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a distributed array can only be copied; `local` is a view of this rank's block")
        return np.asarray(self[...], dtype)

    # Who owns what

    @property
    def local(self) -> NDArray[Any]:
        """This rank's own elements, as a writable view that keeps them alive.

        It equals `a[a.local_index]`. Loads and stores are not ordered with any rank's operations, so
        put a barrier between the two.
        """
        return self._storage.local().transpose(self._axes)

    @property
    def local_index(self) -> tuple[Any, ...]:
        """The index of this rank's own elements: see `owned_by`."""
        return self.owned_by(self.team.rank)

    def owned_by(self, rank: int) -> tuple[Any, ...]:
        """The index of the elements that `rank` owns: slices, or `numpy.ix_` arrays if it is cyclic."""
        runs = self._runs(self.team._member(rank))
        if all(len(axis) <= 1 for axis in runs):
            return tuple(slice(*axis[0]) if axis else slice(0, 0) for axis in runs)
        return np.ix_(*([index for run in axis for index in range(*run)] for axis in runs))

    def owner(self, index: Key) -> int:
        """The rank that owns the element at `index`."""
        return self._storage.owner(self._stored_index(index))

    def _runs(self, rank: int) -> list[list[tuple[int, int]]]:
        stored = self._storage.ranges(rank)
        return [stored[axis] for axis in self._axes]

    @functools.cached_property
    def _own_slices(self) -> list[list[tuple[slice, slice]]]:
        """For each axis, slices of the array and of `local` that cover this rank's indices."""
        return [_pair_slices(runs) for runs in self._runs(self.team.rank)]

    def _stored_index(self, index: Key) -> list[int]:
        selection = Selection(index, self.shape)
        if not selection.is_scalar:
            raise IndexError(f"{index!r} does not name one element of an array of shape {self.shape}")
        by_stored_axis = sorted(zip(self._axes, selection.entries, self.shape, strict=True))
        return [position % length for _, position, length in by_stored_axis]

    # One-sided operations

    def get(self, key: Key, out: NDArray[Any] | None = None) -> Any:
        """A copy of `a[key]`, in `out` if that is given. Not collective; the data is there on return."""
        return self._read(key, out, True)[1]()

    def put(self, key: Key, values: ArrayLike) -> None:
        """`a[key] = values`. Not collective; `values` is reusable on return."""
        self._write(key, values, None, True)

    def accumulate(self, key: Key, values: ArrayLike, scale: complex | np.number[Any] = 1) -> None:
        """`a[key] += scale * values`, atomically for each element against other accumulates.

        An index that repeats counts each time, as in `numpy.add.at`. It completes as `put` does.
        """
        self._write(key, values, self._scale(scale), True)

    def get_async(self, key: Key, out: NDArray[Any] | None = None) -> Future[Any]:
        """Starts a `get`. The data is there once the future is done."""
        return Future(*self._read(key, out, False))

    def put_async(self, key: Key, values: ArrayLike) -> Future[None]:
        """Starts a `put`. `values` is reusable once the future is done."""
        return Future(self._write(key, values, None, False), lambda: None)

    def accumulate_async(
        self, key: Key, values: ArrayLike, scale: complex | np.number[Any] = 1
    ) -> Future[None]:
        """Starts an `accumulate`. `values` is reusable once the future is done."""
        return Future(self._write(key, values, self._scale(scale), False), lambda: None)

    def fetch_add(self, index: Key, increment: int = 1) -> Any:
        """Adds to one integer of 32 or 64 bits, and returns what it was before.

        Not collective; every rank sees it on return. It is atomic against other calls of this method,
        but not against accumulates.
        """
        return self._fetch_add(self._stored_index(index), increment)

    def _fetch_add(self, stored_index: list[int], increment: int) -> Any:
        if self.dtype.kind not in "iu" or self.dtype.itemsize < 4:
            raise TypeError(f"fetch_add takes integers of 32 or 64 bits, not {self.dtype}")
        before = self._storage.fetch_add(stored_index, self._scale(increment))
        return np.frombuffer(before, self.dtype)[0]

    def _scale(self, scale: Any) -> bytes:
        if self.dtype.kind == "b":
            raise TypeError("booleans cannot be accumulated: use an integer dtype, or assign True")
        return _values.factor(scale, self.dtype).tobytes()

    def _read(self, key: Key, out: Any, blocks: bool) -> tuple[list[_core.InFlight], Callable[[], Any]]:
        """The transfers of a get, and what gives its result once they are complete."""
        operation = True, None, blocks
        values = self._empty(key) if out is None else out
        if transfer := self._move_patch(operation, key, values):
            return [transfer], lambda: values
        selection = Selection(key, self.shape)
        if out is not None:
            _check_out(out, selection, self.dtype)
        is_direct = out is not None and out.dtype == self.dtype and not np.may_share_memory(out, self.local)
        values = np.asarray(out) if is_direct else np.empty(selection.shape, self.dtype)

        def finish() -> Any:
            if out is None:
                return values[()] if selection.is_scalar else values
            if not is_direct:
                np.copyto(out, values)
            return out

        return selection.move(self, operation, values), finish

    def _write(self, key: Key, values: Any, scale: bytes | None, blocks: bool) -> list[_core.InFlight]:
        operation = False, scale, blocks
        if transfer := self._move_patch(operation, key, values):
            return [transfer]
        if scale is not None:
            values = _values.added(values, self.dtype)
        elif type(values) in (int, float, complex):
            values = _values.element(values, self.dtype)
        if transfer := self._move_patch(operation, key, values):
            return [transfer]
        selection = Selection(key, self.shape)
        if scale is None:
            values = _values.assigned(values, self.dtype, selection)
        selection.entries = [self._apart(entry) for entry in selection.entries]
        values = _values.broadcast(self._apart(values), key, self.shape, selection)
        return selection.move(self, operation, values)

    def _apart(self, given: Any) -> Any:
        """A copy of `given` if a write to this array could change it."""
        overlaps = isinstance(given, np.ndarray) and np.may_share_memory(given, self.local)
        return given.copy() if overlaps else given

    # Views

    @property
    def T(self) -> Array:
        """The same elements with the axes reversed. Not collective."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Array:
        """The same elements with the axes in another order, as in NumPy. Not collective."""
        stand_in(self.shape).transpose(*axes)
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else normalize_axis_tuple(given, self.ndim)
        return Array(self._storage, self.team, self._distribution, [self._axes[axis] for axis in order])

    def patch(self, key: Key = ...) -> _patch.Patch:
        """Names the part `a[key]` for linear algebra, without copying it. Not collective."""
        return _patch.Patch(self, tuple(range(length) for length in self.shape)).patch(key)

    # Collectives

    @contextlib.contextmanager
    def _exclusively(self, name: str, others: Sequence[Array] = ()) -> Iterator[None]:
        """Collective. Meets the members before and after the block, with no operation under way."""
        if any(other.team is not self.team for other in others):
            raise ValueError(f"{name}: the arrays belong to different teams")
        self._meet(name, others)
        try:
            yield
        except Exception:
            # It may be this rank's alone, as an overflow is, and the program may catch it.
            self._meet(name, others)
            raise
        self._meet(name, others)

    def _meet(self, name: str, others: Sequence[Array]) -> None:
        self._storage.meet(name, [other._storage for other in others])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _elementwise.apply(ufunc, inputs, options) if method == "__call__" else NotImplemented

    def fill(self, value: Any) -> None:
        """Collective. Sets every element to `value`."""
        converted = _values.element(value, self.dtype)
        with self._exclusively("fill"):
            self.local.fill(converted)

    def copy(self) -> Array:
        """Collective. A copy with the same distribution."""
        return self.astype(self.dtype)

    def astype(self, dtype: DTypeLike) -> Array:
        """Collective. A copy with the same distribution, converted as NumPy does."""
        return _elementwise.copy_into(_create.zeros_like(self, dtype), self)

    def sum(self, axis: None = None, dtype: DTypeLike | None = None, out: None = None) -> Any:
        """Collective. The sum of all elements. `einsum` sums along axes."""
        return _elementwise.reduce(self, np.add, axis, out, dtype)

    def min(self, axis: None = None, out: None = None) -> Any:
        """Collective. The smallest element."""
        return _elementwise.reduce(self, np.minimum, axis, out)

    def max(self, axis: None = None, out: None = None) -> Any:
        """Collective. The largest element."""
        return _elementwise.reduce(self, np.maximum, axis, out)

    def any(self, axis: None = None, out: None = None) -> Any:
        """Collective. Whether any element is true."""
        return _elementwise.reduce(self, np.logical_or, axis, out)

    def all(self, axis: None = None, out: None = None) -> Any:
        """Collective. Whether every element is true."""
        return _elementwise.reduce(self, np.logical_and, axis, out)

    def argmin(self, axis: None = None, out: None = None) -> int:
        """Collective. The first place of the smallest element, in row-major order."""
        return _elementwise.locate(self, np.argmin, axis, out)

    def argmax(self, axis: None = None, out: None = None) -> int:
        """Collective. The first place of the largest element, in row-major order."""
        return _elementwise.locate(self, np.argmax, axis, out)


def _check_out(out: Any, selection: Selection, dtype: np.dtype[Any]) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.shape != selection.shape:
        raise ValueError(f"the index selects the shape {selection.shape}, but out has {out.shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast {dtype} to out's {out.dtype} with the rule 'same_kind'")


def _pair_slices(runs: list[tuple[int, int]]) -> list[tuple[slice, slice]]:
    lengths = [stop - start for start, stop in runs]
    if len(runs) > 1 and lengths[0] < len(runs):
        # Short cyclic blocks: a stride through each place in a block takes fewer transfers.
        first, block, cycle = runs[0][0], lengths[0], runs[1][0] - runs[0][0]
        return [(slice(first + at, runs[-1][1], cycle), slice(at, None, block)) for at in range(block)]
    ends = itertools.accumulate(lengths)
    return [(slice(*run), slice(end - n, end)) for run, n, end in zip(runs, lengths, ends, strict=True)]
