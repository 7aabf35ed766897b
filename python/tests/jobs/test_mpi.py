"""Jobs under mpirun. MPIRUN is the command, up to the number of ranks."""

import os

import pytest
from support import Job

MPIRUN = os.environ.get("MPIRUN", "mpirun -n").split()


def under_mpirun(program, ranks=2, **options):
    return Job(program, ranks, [*MPIRUN, str(ranks)], **options)


def test_a_communicator_is_the_job():
    program = """
        from mpi4py import MPI
        half = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2)
        team = farspan.init(comm=half)
        assert farspan.init(comm=half) is team and team.rank == half.rank
        a = farspan.zeros(5)
        a.accumulate(..., MPI.COMM_WORLD.rank + 1)
        print(team.size, a.max())
        MPI.Finalize()
    """
    assert under_mpirun(program, 3, start="").finish()[0] == ["1 2.0", "2 4.0", "2 4.0"]


def test_a_wait_keeps_the_programs_messages_moving():
    program = """
        from mpi4py import MPI
        data = np.full(1 << 16, world.rank)
        if world.rank == 0:
            request = MPI.COMM_WORLD.Irecv(data, 1)
        else:
            time.sleep(0.1)
            MPI.COMM_WORLD.Ssend(data, 0)
        world.barrier()
        world.rank or request.Wait()
        print(data.min())
    """
    assert under_mpirun(program).finish()[0] == ["1", "1"]


def test_an_uncaught_exception_ends_the_job():
    _, errors = under_mpirun("1 / 0 if world.rank else time.sleep(600)").finish(1)
    assert "rank 1: uncaught exception" in errors and "ZeroDivisionError" in errors


@pytest.mark.parametrize(
    ("start", "variables", "text"),
    [
        ("sys.modules['mpi4py'] = None; farspan.init()", {"PMI_SIZE": "2"}, "pip install mpi4py"),
        ("farspan.init()", {"MV2_COMM_WORLD_SIZE": "2"}, "MPI sees only one"),
        ("farspan.init(comm=4)", {}, "intracommunicator"),
    ],
)
def test_a_wrong_start_says_what_to_do(start, variables, text):
    assert text in Job("", 1, launcher=[], start=start, **variables).finish(1)[1]
