"""Making arrays, their memory, and their files."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same, distributions, numbers, pairs

import farspan


@given(pairs(), st.data())
def test_copies_between_distributions_and_owners(world, pair, data):
    a, model = pair
    copy = farspan.array(a, distribution=data.draw(distributions(a.shape)))
    assert_same(copy, model)
    assert_same(a.astype(complex), model.astype(complex))
    owners = np.full(a.shape, -1)
    for rank in range(world.size):
        owners[a.owned_by(rank)] = rank
    assert (owners >= 0).all()
    if a.size:
        index = tuple(data.draw(st.integers(-length, length - 1)) for length in a.shape)
        assert a.owner(index) == owners[index]


def test_ways_to_make_an_array(world):
    assert_same(farspan.ones((2, 3), np.int8), np.ones((2, 3), np.int8))
    assert_same(farspan.full((2, 3), [1, 2, 3]), np.full((2, 3), [1, 2, 3]))
    assert_same(farspan.array(np.arange(5, dtype=">f4")), np.arange(5, dtype="f4"))
    last = world.size - 1
    assert_same(
        farspan.array([[1, 2]] if world.rank == last else None, "i2", root=last), np.array([[1, 2]], "i2")
    )


@pytest.mark.parametrize(
    ("error", "text", "arguments"),
    [
        (ValueError, "negative", {"shape": (-1, 2)}),
        (ValueError, "1 to 7", {"shape": ()}),
        (ValueError, "1 to 7", {"shape": (1,) * 8}),
        (TypeError, "integer", {"shape": (2.0,)}),
        (TypeError, "object", {"shape": 2, "dtype": object}),
        (TypeError, "byte order", {"shape": 2, "dtype": ">f8"}),
        (MemoryError, "bytes", {"shape": (2**25, 2**25)}),
        (ValueError, "add up", {"shape": 5, "distribution": farspan.Distribution(lengths=[[4]])}),
        (TypeError, "Distribution", {"shape": 5, "distribution": "cyclic"}),
    ],
)
def test_bad_arrays_are_refused(error, text, arguments):
    with pytest.raises(error, match=text):
        farspan.zeros(**arguments)


def test_the_local_view_is_the_block_and_outlives_the_array(world):
    a = farspan.zeros((64, 600))
    view = a.local[::2]
    view[...] = world.rank + 1
    world.barrier()
    assert all((a[a.owned_by(rank)][::2] == rank + 1).all() for rank in range(world.size))
    del a
    gc.collect()
    for _ in range(3):
        farspan.full((64, 600), -1.0)
    assert (view == world.rank + 1).all()


def test_ranks_may_collect_garbage_at_different_times(world):
    kept = []
    for turn in range(2 * world.size):
        a = farspan.full(50, turn)
        if turn % world.size == world.rank:
            kept.append((turn, a))
        del a
    world.barrier()
    assert all((a[:] == turn).all() for turn, a in kept)


def test_dropped_arrays_give_their_memory_back():
    def resident():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssShmem"))

    before = resident()
    for _ in range(30):
        farspan.zeros(4 << 20)
    assert resident() - before < 100 << 20


def test_futures_keep_their_buffers_alive(world):
    a = farspan.zeros((world.size, 1 << 18))
    peer = (world.rank + 1) % world.size
    values = np.full(1 << 18, world.rank + 1.0)
    reference, future = weakref.ref(values), a.put_async(peer, values)
    del values
    assert reference() is not None
    del future
    np.full(1 << 18, -1.0)
    world.barrier()
    assert (a[peer] == world.rank + 1).all()
    world.barrier()
    assert reference() is None
    future = a.get_async(peer)
    while not future.done():
        pass
    assert future.result() is future.result()
    assert (future.result() == world.rank + 1).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_files_go_to_and_from_numpy(world, directory, dtype):
    model = numbers((5, 4, 3), dtype)
    if world.rank == 0:
        np.save(directory / "theirs", np.asfortranarray(model, dtype.newbyteorder(">")))
    world.barrier()
    a = farspan.load(directory / "theirs.npy", distribution=farspan.Distribution(cyclic=(2, 1, 2)))
    assert_same(a, model)
    farspan.save(directory / "ours", a)
    farspan.save(str(directory / "turned.npy"), a.T)
    assert_same(np.load(directory / "ours.npy"), model)
    assert_same(np.load(directory / "turned.npy"), model.T)
    assert len(list(directory.iterdir())) == 3


def test_bad_files_raise_on_every_rank(world, directory):
    if world.rank == 0:
        np.savez(directory / "archive", np.ones(3))
        np.save(directory / "text", np.array(["a"]))
        np.save(directory / "short", np.ones(100, "i2"))
        (directory / "short.npy").write_bytes((directory / "short.npy").read_bytes()[:-1])
    world.barrier()
    for name, error, text in [
        ("missing.npy", FileNotFoundError, "missing.npy"),
        ("archive.npz", ValueError, "zip archive"),
        ("text.npy", ValueError, "U1"),
        ("short.npy", ValueError, "cut short"),
    ]:
        with pytest.raises(error, match=text):
            farspan.load(directory / name)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        farspan.save(directory / "nowhere" / "a", farspan.zeros(3))
