"""Counters and locks."""

from __future__ import annotations

import math
import threading
from typing import TYPE_CHECKING

import numpy as np

from . import _core, _create

if TYPE_CHECKING:
    from ._team import Team


class Counter:
    """A 64-bit integer that any member of a team changes atomically. `Team.counter` makes one.

    It is an endless iterator, which gives each number to just one caller:

        while (task := next(counter)) < tasks:
            ...
    """

    def __init__(self, team: Team, start: int) -> None:
        self._word = _create.full(1, start, np.int64, team=team)

    def __iter__(self) -> Counter:
        return self

    def __next__(self) -> int:
        return self.fetch_add(1)

    def fetch_add(self, increment: int = 1) -> int:
        """Adds `increment`, and returns the value before. Not collective; all see it on return."""
        return int(self._word._fetch_add([0], increment))

    @property
    def value(self) -> int:
        """Its present value. Not collective."""
        return self.fetch_add(0)

    def reset(self, value: int = 0) -> None:
        """Collective. Sets it to `value`, once all members are done with it."""
        self._word.fill(value)


class Lock:
    """A fair lock among all threads of a team's ranks. `Team.lock` makes one; use it in `with`.

    Releasing it completes the rank's operations, so the next holder sees them. No method is
    collective.
    """

    def __init__(self, mutexes: _core.Mutexes, owner: int, index: int) -> None:
        self._mutexes, self._owner, self._index = mutexes, owner, index
        self._held: tuple[_core.Guard, threading.Thread] | None = None

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        """Takes the lock as `threading.Lock.acquire` does, and says whether it has it."""
        seconds = 0 if not blocking else math.inf if timeout == -1 else timeout
        if not seconds >= 0:
            raise ValueError(f"timeout must be -1 or at least 0, not {timeout}")
        held, thread = self._held, threading.current_thread()
        if held and held[1] is thread and seconds == math.inf:
            raise RuntimeError("this thread already holds the lock, and would wait for ever")
        guard = self._mutexes.acquire(self._owner, self._index, seconds)
        if guard:
            self._held = guard, thread
        return guard is not None

    def release(self) -> None:
        """Completes this rank's operations, and hands the lock on."""
        held, self._held = self._held, None
        if held is None:
            raise RuntimeError("this rank does not hold the lock")
        held[0].release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()
