"""Teams and their collectives."""

from __future__ import annotations

import operator
import pickle
from typing import Any, Literal, NoReturn, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _core, _job, _sync

Op = Literal["sum", "product", "min", "max", "and", "or", "xor"]
T = TypeVar("T")


class Team:
    """An ordered set of ranks. `init` returns the world, from which `split` makes others.

    Its members make the same collective calls in the same order, from one thread at a time. If they
    differ, all get `MismatchError`. Collectives leave their arguments alone and return new objects.
    Of them only `barrier` completes earlier puts and accumulates.
    """

    def __init__(self, core: _core.Team) -> None:
        self._core = core

    def __repr__(self) -> str:
        return f"<farspan.Team: rank {self.rank} of {self.size}>"

    @property
    def rank(self) -> int:
        """This process's number in the team."""
        return self._core.rank

    @property
    def size(self) -> int:
        """The number of members."""
        return self._core.size

    def world_rank(self, rank: int) -> int:
        """What the member `rank` is called in the whole job."""
        return self._core.world_rank(self._member(rank))

    def node_of(self, rank: int) -> int:
        """The node of the member `rank`. The ranks of a node share memory."""
        return self._core.node_of(self._member(rank))

    def fence(self) -> None:
        """Completes this rank's operations on all arrays: every rank then sees them. Not collective."""
        self._core.fence()

    def barrier(self) -> None:
        """Collective. `fence`, and waits for all members: each then sees what any wrote before."""
        self._core.barrier()

    def abort(self, message: str = "aborted", status: int = 1) -> NoReturn:
        """Prints `message` with this rank's number, and ends the whole job. Not collective."""
        _job.abort(str(message), status)

    def split(self, color: int | None, key: int = 0) -> Team | None:
        """Collective. The team of the members that give the same `color`, ordered by `key` and then
        by their rank here. A member that gives None joins none."""
        if color is not None and color < 0:
            raise ValueError(f"color must be None or at least 0, not {color}")
        core = self._core.split(color, key)
        return core and Team(core)

    def node_team(self) -> Team:
        """Collective. The members that share this rank's memory."""
        return cast(Team, self.split(self.node_of(self.rank)))

    def counter(self, start: int = 0) -> _sync.Counter:
        """Collective. A shared counter, such as one that deals out tasks."""
        return _sync.Counter(self, start)

    def lock(self) -> _sync.Lock:
        """Collective. A lock that all members share."""
        return self.locks(1)[0]

    def locks(self, count: int) -> list[_sync.Lock]:
        """Collective. That many locks, whose state is spread over the members."""
        if count < 0:
            raise ValueError(f"there cannot be {count} locks")
        mutexes = self._core.mutexes(-(-count // self.size))
        return [_sync.Lock(mutexes, n % self.size, n // self.size) for n in range(count)]

    def broadcast(self, value: T | None = None, root: int = 0) -> T:
        """Collective. The `value` of the member `root`, which may be anything that can be pickled."""
        is_root = self._member(root) == self.rank
        data = bytearray(pickle.dumps(value, protocol=5) if is_root else b"")
        length = np.array(len(data))
        self._core.broadcast(length, root)
        message = np.frombuffer(data, np.uint8) if is_root else np.empty(int(length), np.uint8)
        self._core.broadcast(message, root)
        return cast(T, value if is_root else pickle.loads(message.data))

    def allgather(self, value: T) -> list[T]:
        """Collective. Every member's `value`, which may be anything that can be pickled."""
        data = pickle.dumps(value, protocol=5)
        joined = self._core.collect(len(data).to_bytes(8, "little") + data).data
        values = []
        while joined:
            end = 8 + int.from_bytes(joined[:8], "little")
            values.append(pickle.loads(joined[8:end]))
            joined = joined[end:]
        return values

    def allreduce(self, values: ArrayLike, op: Op = "sum") -> Any:
        """Collective. Combines the members' numbers or arrays, element by element.

        All give the same shape and dtype, and get the same bits. Integers wrap; a sum or product of
        booleans is an integer.
        """
        return self._reduce(values, op, None)

    def reduce(self, values: ArrayLike, op: Op = "sum", root: int = 0) -> Any:
        """Collective. `allreduce` for the member `root` only. The others get None."""
        result = self._reduce(values, op, self._member(root))
        return result if root == self.rank else None

    def scan(self, values: ArrayLike, *, exclusive: bool = False) -> Any:
        """Collective. The sum over the members up to this one; without it if `exclusive`."""
        data = _operand(values, "sum")
        self._core.prefix_sum(data, exclusive)
        return data[()] if data.ndim == 0 else data

    def alltoall(self, values: ArrayLike) -> NDArray[Any]:
        """Collective. Sends `values[n]` to member `n`. Entry `n` of the result comes from it."""
        outgoing = np.asarray(values)
        if outgoing.shape[:1] != (self.size,):
            raise ValueError(f"the shape {outgoing.shape} does not begin with the team's size, {self.size}")
        incoming = np.empty(outgoing.shape, outgoing.dtype)
        self._core.all_to_all(incoming, outgoing.tobytes())
        return incoming

    def _reduce(self, values: ArrayLike, op: Op, root: int | None) -> Any:
        data = _operand(values, op)
        self._core.reduce(data, op, root)
        return data[()] if data.ndim == 0 else data

    def _member(self, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"there is no rank {rank} in a team of {self.size}")
        return rank


def _operand(values: ArrayLike, op: Op) -> NDArray[Any]:
    """A packed copy of `values`, for a reduction to overwrite."""
    given = np.asarray(values)
    counts = given.dtype == bool and op in ("sum", "product")
    return given.astype(int if counts else given.dtype.newbyteorder("="), order="C")
