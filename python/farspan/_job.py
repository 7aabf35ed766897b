"""Starting and ending the process's job."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
import threading
import traceback
import warnings
from types import TracebackType
from typing import Any, NoReturn

from . import _core, _mpi, _team

_starting = threading.RLock()
_world: _team.Team | None = None
_bootstrap: _mpi.Bootstrap | None = None
_pid = os.getpid()


def init(comm: Any = None) -> _team.Team:
    """Joins the job, and returns the team of all its ranks. Collective the first time.

    With `comm`, an mpi4py communicator, the job is its ranks. Otherwise it is those that
    `python -m farspan`, mpirun or srun has started, or else this process alone. Later calls
    return the same team.

    In a job of several ranks, an uncaught exception in any thread then ends them all, and standard
    output is written line by line.
    """
    global _world, _bootstrap, _pid
    with _starting:
        if _world is not None:
            if comm is not None and not (_bootstrap and _bootstrap.is_on(comm)):
                raise ValueError("the job has already started on other ranks: call finalize() first")
            return _world
        is_launched = bool(os.environ.get("FARSPAN_LAUNCHED"))
        if comm is None and not is_launched and (variable := _core.mpi_variable()):
            comm = _mpi.launchers_world(variable)
        if comm is None and not is_launched and os.environ.get("FARSPAN_RANKS", "") not in ("", "1"):
            message = "FARSPAN_RANKS is set, but plain Python is one rank: use `python -m farspan`"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        bootstrap = None if comm is None else _mpi.Bootstrap(comm, finalize)
        _world, _bootstrap, _pid = _team.Team(_core.start(bootstrap)), bootstrap, os.getpid()
        os.register_at_fork(after_in_child=_core.note_fork)
        if _world.size > 1:
            _end_job_on_exceptions()
            # Lines of different ranks then do not mix, and none is lost when a rank is killed.
            for stream in sys.stdout, sys.stderr:
                if isinstance(stream, io.TextIOWrapper):
                    stream.reconfigure(line_buffering=True, write_through=False)
        return _world


def finalize() -> None:
    """Collective. Completes all operations and ends the job, as the program's exit otherwise does.

    Its arrays and teams then raise `Error`, but NumPy views of local blocks stay valid. `init` may
    start another job.
    """
    global _world, _bootstrap
    if os.getpid() != _pid:
        return
    with _starting:
        _core.finish()
        if _bootstrap:
            _bootstrap.close()
        _world = _bootstrap = None


def abort(message: str, status: int) -> NoReturn:
    """Prints `message` with this rank's number, and ends every rank."""
    # A closed stream must not keep the job alive.
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    with contextlib.suppress(Exception):
        text = f"farspan: rank {_world.rank if _world else 0}: {message.rstrip()}\n"
        os.write(2, text.encode(errors="backslashreplace"))
    _core.abort(status)


def _end_job(error: BaseException | None) -> None:
    if error and _world and _world.size > 1 and os.getpid() == _pid and not isinstance(error, SystemExit):
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        abort("uncaught exception\n" + "".join(traceback.format_exception(error)), status)


def _end_job_on_exceptions() -> None:
    main_hook, thread_hook = sys.excepthook, threading.excepthook

    def in_main(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        _end_job(error)
        main_hook(kind, error, trace)

    def in_thread(arguments: threading.ExceptHookArgs) -> None:
        _end_job(arguments.exc_value)
        thread_hook(arguments)

    sys.excepthook, threading.excepthook = in_main, in_thread
