"""The results of non-blocking operations."""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from . import _core

T = TypeVar("T")


class Future(Generic[T]):
    """An operation that is under way, and finishes whatever the program does meanwhile.

    Its NumPy array stays alive until then, even if the future is dropped. Leave that array alone
    until `done` is true or `result` has returned.
    """

    def __init__(self, transfers: Sequence[_core.InFlight], finish: Callable[[], T]) -> None:
        self._transfers, self._finish = transfers, finish
        self._results: list[T] = []
        self._finishing = threading.Lock()

    def done(self) -> bool:
        """Whether it is complete, so that `result` would return at once."""
        # Each is asked, since that also sends one that is waiting to join a burst.
        is_done = all([transfer.done() for transfer in self._transfers])
        if is_done:
            self.result()
        return is_done

    def result(self) -> T:
        """Waits until a get has its data, and returns it; or until a write's array is reusable.

        After Ctrl-C the operation goes on, and this may be called again.
        """
        for transfer in self._transfers:
            transfer.wait()
        with self._finishing:
            if not self._results:
                self._results.append(self._finish())
                self._transfers = ()
        return self._results[0]
