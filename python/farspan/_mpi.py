"""An mpi4py communicator as the bootstrap. The package itself is linked to no MPI."""

import atexit
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import _core


def launchers_world(variable: str) -> Any:
    """The world of the mpirun or srun that has set `variable`."""
    try:
        world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    except (ImportError, RuntimeError) as cause:
        raise _core.Error(
            f"this program was started by mpirun or srun ({variable} is set), which needs mpi4py and "
            "that MPI's library: `pip install mpi4py`. On one machine, `python -m farspan -n 4 SCRIPT` "
            "needs neither"
        ) from cause
    return world


class Bootstrap:
    """What the library calls to start and end a job. No array data passes through it."""

    def __init__(self, comm: Any, finalize: Callable[[], None]) -> None:
        mpi: Any = sys.modules.get("mpi4py.MPI")
        if mpi is None or not isinstance(comm, mpi.Intracomm):
            raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
        if not mpi.Is_initialized() or mpi.Is_finalized():
            raise _core.Error("MPI is not initialized, or has been finalized")
        if comm == mpi.COMM_NULL:
            raise ValueError("comm is MPI.COMM_NULL: this process is not one of its ranks")
        if mpi.COMM_WORLD.size == 1:
            _core.check_launched_alone()
        self._mpi, self._comm = mpi, comm.Dup()
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._is_threaded = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        # The job's end needs MPI, so it comes before MPI's, whether the program or mpi4py asks for that.
        atexit.register(finalize)
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: finalize()), None)

    def is_on(self, comm: Any) -> bool:
        return isinstance(comm, self._mpi.Intracomm) and self._comm.Compare(comm) == self._mpi.CONGRUENT

    def all_gather(self, mine: bytes) -> bytes:
        everyones = bytearray(len(mine) * self.size)
        self._comm.Allgather([mine, self._mpi.BYTE], [everyones, self._mpi.BYTE])
        return bytes(everyones)

    def abort(self, status: int) -> None:
        self._comm.Abort(status)

    def progress(self) -> None:
        """The main thread calls it during a wait, when another may be inside MPI."""
        if self._is_threaded or threading.active_count() == 1:
            self._comm.Iprobe()

    def close(self) -> None:
        self._comm.Free()
