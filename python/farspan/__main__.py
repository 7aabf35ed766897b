"""The launcher: `python -m farspan -n 4 script.py`."""

import argparse
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from . import _core

# Seconds that the ranks get after Ctrl-C, to run their handlers and say where they were.
TIME_TO_STOP = 3


def parse() -> tuple[int, list[str]]:
    """The number of ranks, and the interpreter's arguments."""
    parser = argparse.ArgumentParser(
        prog="python -m farspan",
        usage="%(prog)s [-n N] (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]",
        description="Starts a Python program's ranks on this machine, and exits with their status.",
    )
    parser.add_argument(
        "-n", "--ranks", type=int, metavar="N", help="default: FARSPAN_RANKS, or one for each core"
    )
    # Only the first option can be ours. All the rest is for the interpreter, options included.
    first = "".join(sys.argv[1:2])
    ours = 2 if first in ("-n", "--ranks") else int(first.startswith(("-n", "--ranks=", "-h", "--help")))
    ranks, arguments = parser.parse_args(sys.argv[1 : 1 + ours]).ranks, sys.argv[1 + ours :]
    if not arguments:
        parser.error("name a script to run")
    if not arguments[0].startswith("-") and not os.path.exists(arguments[0]):
        parser.error(f"there is no file {arguments[0]!r}")
    if ranks is not None and not 0 < ranks < 2**32:
        parser.error(f"there cannot be {ranks} ranks")
    return ranks or _core.default_ranks(), arguments


def run(ranks: int, arguments: list[str]) -> int:
    # Otherwise each rank's BLAS would start a thread for every core.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
    job = ThreadPoolExecutor().submit(_core.launch, ranks, sys.executable, arguments)
    try:
        return job.result()
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        deadline = time.monotonic() + TIME_TO_STOP
        while not job.done() and time.monotonic() < deadline:
            time.sleep(0.02)
        return 128 + signal.SIGINT


def main() -> NoReturn:
    try:
        status = run(*parse())
    except (_core.Error, ValueError) as error:
        sys.exit(f"farspan: {error}")
    # A normal exit would wait for the launcher's thread, whose end is what kills the ranks.
    os._exit(status)


if __name__ == "__main__":
    main()
