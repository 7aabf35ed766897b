"""Collectives, teams, counters and locks."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import DTYPES, assert_same, numbers

import farspan


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reductions_agree_with_numpy(world, dtype):
    everyones = numbers((world.size, 3, world.size), dtype).transpose(0, 2, 1)
    mine, wide = everyones[world.rank], int if dtype.kind == "b" else dtype
    assert_same(world.allreduce(mine), everyones.sum(0, wide))
    assert_same(world.allreduce(mine[0, 0], "product"), everyones[:, 0, 0].prod(0, wide))
    assert_same(world.scan(mine), everyones[: world.rank + 1].sum(0, wide))
    assert_same(world.scan(mine, exclusive=True), everyones[: world.rank].sum(0, wide))
    assert_same(world.alltoall(mine), everyones[:, world.rank])
    assert_same(world.allreduce(mine[:0]), everyones.sum(0, wide)[:0])
    if dtype.kind != "c":
        largest = world.reduce(mine, "max", root=world.size - 1)
        assert_same(largest, everyones.max(0) if world.rank == world.size - 1 else None)
    if dtype.kind in "biu":
        assert_same(world.allreduce(mine, "xor"), np.bitwise_xor.reduce(everyones))


def test_objects_are_broadcast_and_gathered(world):
    for root in range(world.size):
        found = world.broadcast({"from": np.full(100_000, world.rank)}, root)
        assert_same(found["from"], np.full(100_000, root))
    assert world.allgather("x" * world.rank) == ["x" * rank for rank in range(world.size)]


def test_bad_collectives_are_refused(world):
    for error, call in [
        (ValueError, lambda: world.allreduce(1, "mean")),
        (ValueError, lambda: world.allreduce(1.0, "xor")),
        (TypeError, lambda: world.allreduce("a")),
        (ValueError, lambda: world.broadcast(1, root=-1)),
        (ValueError, lambda: world.alltoall(np.ones(world.size + 1))),
        (ValueError, lambda: world.alltoall([None] * world.size)),
        (ValueError, lambda: world.split(-1)),
    ]:
        with pytest.raises(error):
            call()
    assert world.allreduce(1) == world.size


def test_teams_have_their_own_arrays(world):
    team = world.split(world.rank % 2, key=-world.rank)
    members = list(range(world.rank % 2, world.size, 2))[::-1]
    assert [team.world_rank(rank) for rank in range(team.size)] == members
    a = farspan.zeros((4, 4), team=team)
    a.accumulate(..., world.rank)
    assert_same(a @ np.eye(4), np.full((4, 4), float(sum(members))))
    with pytest.raises(ValueError, match="different teams"):
        a + farspan.zeros((4, 4))
    assert world.split(None) is None
    nodes = world.allgather(world.node_of(world.rank))
    assert world.node_team().size == nodes.count(nodes[world.rank])


def test_a_mismatch_raises_on_every_rank(world):
    team = world.split(0)
    a, b = farspan.zeros(4, team=team), farspan.zeros(4, team=team)
    if world.size == 1:
        return assert_same(a.sum(), np.float64(0))
    with pytest.raises(farspan.MismatchError, match="fill"):
        (a if world.rank == 0 else b).fill(1)


def test_a_counter_deals_each_number_once(world):
    counter = world.counter(5)
    for start in 5, 0:
        mine = list(itertools.takewhile(lambda task: task < 200, counter))
        assert sorted(itertools.chain(*world.allgather(mine))) == list(range(start, 200))
        assert counter.value == 200 + world.size
        counter.reset()
    words = farspan.zeros((3, 2), np.uint32).T
    assert sorted(world.allgather(words.fetch_add((0, -1), 2))) == list(range(0, 2 * world.size, 2))
    assert words[0, 2] == 2 * world.size


def test_a_lock_excludes_ranks_and_threads(world):
    total, lock = farspan.zeros(1, int), world.locks(world.size + 1)[-2]

    def add(_):
        with lock:
            total[0] += 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add, range(60)))
    assert total.sum() == 60 * world.size


def test_a_wait_for_a_lock_can_be_given_up(world):
    lock = world.lock()
    if world.rank == 0:
        lock.acquire()
        with pytest.raises(RuntimeError, match="already holds"):
            lock.acquire()
    world.barrier()
    assert not lock.acquire(blocking=False)
    assert not lock.acquire(timeout=0.03)
    world.barrier()
    if world.rank == 0:
        lock.release()
    with pytest.raises(RuntimeError, match="does not hold"):
        lock.release()
    assert lock.acquire()
    lock.release()
