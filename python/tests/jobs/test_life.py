"""How jobs start and end, and what signals do to them."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import Job

ROUTES = pytest.mark.parametrize("route", [{}, {"FARSPAN_RANKS_PER_NODE": "1"}], ids=["shm", "tcp"])


def test_plain_python_is_one_rank_whatever_the_environment_asks():
    output, errors = Job("print(farspan.init() is world)", 1, launcher=[], FARSPAN_RANKS="3").finish()
    assert output == ["True"]
    assert "python -m farspan" in errors


def test_the_launcher_passes_arguments_on_and_refuses_its_own_mistakes(tmp_path):
    script = tmp_path / "my script.py"
    script.write_text("import sys, farspan\nprint(farspan.init().rank, sys.argv[1:])")

    def run(*arguments):
        command = [sys.executable, "-m", "farspan", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert sorted(run("-n2", script, "-n", "5").stdout.splitlines()) == ["0 ['-n', '5']", "1 ['-n', '5']"]
    for arguments, text in [
        (["-n", "0", script], "0 ranks"),
        (["-n", "9999", script], "4096"),
        (["no.py"], "no.py"),
    ]:
        refused = run(*arguments)
        assert refused.returncode != 0 and text in refused.stderr and "Traceback" not in refused.stderr


@pytest.mark.parametrize("call", ["mistake()", "threading.Thread(target=mistake).start()"])
def test_an_uncaught_exception_ends_the_job(call):
    program = f"""
        def mistake():
            farspan.init().world_rank(7)
        print("before")
        world.barrier()
        if world.rank == 1:
            {call}
        time.sleep(600)
    """
    output, errors = Job(program, 3).finish(1)
    assert output == ["before"] * 3
    assert "rank 1: uncaught exception\nTraceback" in errors
    assert "in mistake" in errors and "ValueError: there is no rank 7" in errors


def test_a_rank_that_exits_with_an_error_ends_the_job():
    _, errors = Job("sys.exit(3) if world.rank == 1 else time.sleep(600)").finish(3)
    assert "rank 1 exited with status 3" in errors


def test_a_rank_that_leaves_early_is_named():
    assert "the end of the job" in Job("world.rank or world.barrier()").finish(1)[1]


@ROUTES
def test_a_rank_at_its_exit_still_serves_the_others(route):
    program = """
        a = farspan.full((2, 1 << 18), 7.0)
        if world.rank == 0:
            time.sleep(0.3)
            print(a[1].mean())
            a.get_async(1)
    """
    assert Job(program, **route).finish() == (["7.0"], "")


@ROUTES
def test_after_the_end_views_stay_and_arrays_raise(route):
    program = """
        a, lock = farspan.ones(100_000), world.lock()
        view, pending = a.local, a.get_async(...)
        farspan.finalize()
        for call in lambda: a[0], a.sum, world.barrier, lock.acquire, lambda: a.put([1], 0):
            try:
                call()
            except farspan.Error as error:
                print(error)
        del a, lock, call
        print(farspan.full(100_000, 2.0).sum(), view.sum(), pending.result().sum())
    """
    assert Job(program, **route).finish()[0] == ["200000.0 50000.0 100000.0"] * 2 + ["the job has ended"] * 10


@ROUTES
def test_a_forked_child_leaves_the_job_alone(route):
    program = """
        a = farspan.ones(10)
        if os.fork() == 0:
            try:
                a[9]
            except farspan.Error:
                del a
                sys.exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1]), a.sum())
    """
    assert Job(program, **route).finish()[0] == ["5 10.0"] * 2


# The timer's thread can send the signal only if the wait has released the GIL.
INTERRUPTED = """
        def interrupted(wait):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                wait()
            except KeyboardInterrupt:
                print("interrupted")
"""


@ROUTES
def test_ctrl_c_raises_in_a_collective_and_in_a_wait_for_a_lock(route):
    program = """
        team, lock = world.split(0), world.lock()
        world.rank == 0 or lock.acquire()
        world.barrier()
        if world.rank == 0:
            interrupted(team.barrier)
            interrupted(lock.acquire)
        world.barrier()
        world.rank == 0 or lock.release()
        with lock:
            pass
        try:
            team.allreduce(1)
        except farspan.MismatchError as error:
            print("rank 0 was interrupted in barrier" in str(error))
    """
    assert Job(INTERRUPTED + program, **route).finish()[0] == ["True"] * 2 + ["interrupted"] * 2


def test_ctrl_c_raises_in_a_transfer_which_then_goes_on():
    program = """
        a, peer = farspan.full((2, 1000), 3.0), world.allgather(os.getpid())[1]
        if world.rank == 0:
            os.kill(peer, signal.SIGSTOP)
            while any(open(f"/proc/{peer}/task/{t}/stat").read().split()[2] != "T" for t in os.listdir(f"/proc/{peer}/task")):
                pass
            pending = a.get_async(...)
            interrupted(pending.result)
            interrupted(lambda: a[...])
            print(pending.done())
            os.kill(peer, signal.SIGCONT)
            print(pending.result().sum())
    """
    output, _ = Job(INTERRUPTED + program, FARSPAN_RANKS_PER_NODE="1").finish()
    assert output == ["6000.0", "False", "interrupted", "interrupted"]


def test_a_signal_handler_that_uses_the_library_in_a_wait_raises():
    program = """
        a = farspan.zeros(4)
        signal.signal(signal.SIGALRM, lambda *_: a[0])
        if world.rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            world.barrier()
        time.sleep(600)
    """
    assert "a signal handler cannot use farspan" in Job(program).finish(1)[1]


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["terminal", "launcher alone"])
def test_ctrl_c_ends_the_job(send):
    job = Job("world.barrier() if world.rank else (print('waiting'), time.sleep(600))")
    assert job.process.stdout.readline() == "waiting\n"
    send(job.process.pid, signal.SIGINT)
    _, errors = job.finish(130)
    assert send is os.kill or "uncaught exception" in errors


def test_the_debugging_tools_work(tmp_path):
    racy = "a = farspan.zeros(8)\na[:] = np.ones(8)"
    assert "put conflicts with" in Job(racy, FARSPAN_CHECK="races").finish(1)[1]
    stuck = "time.sleep(600) if world.rank else world.barrier()"
    assert "rank 1 has not arrived" in Job(stuck, FARSPAN_TIMEOUT="1").finish(1)[1]
    clean = (
        "a = farspan.ones((8, 8))\na.accumulate(..., 1)\na += (a @ a).T\nnext(world.counter())\na[[1, 5], 2]"
    )
    trace = tmp_path / "trace.json"
    _, errors = Job(clean, FARSPAN_CHECK="races", FARSPAN_TRACE=str(trace), FARSPAN_STATS="1").finish()
    assert "farspan stats: rank=1" in errors
    assert {"accumulate", "get"} <= {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
