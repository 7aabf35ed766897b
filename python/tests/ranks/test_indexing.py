"""Gets, puts and accumulates against NumPy."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same, dtypes, in_any_memory, keys, numbers, outcome, pairs

import farspan


@given(pairs(), st.data())
def test_gets_agree_with_numpy(pair, data):
    a, model = pair
    assert_same(a.local, model[a.local_index])
    for _ in range(4):
        key = data.draw(keys(a.shape))
        expected, error = outcome(lambda: model[key])
        for get in a.__getitem__, a.get, lambda key: a.get_async(key).result():
            found, found_error = outcome(lambda: get(key))
            assert found_error == error
            if not error:
                assert_same(found, expected)
        if not error:
            out = data.draw(in_any_memory(np.zeros_like(expected)))
            assert (
                a.get(key, out=out) if data.draw(st.booleans()) else a.get_async(key, out).result()
            ) is out
            assert_same(out, np.asarray(expected))


@st.composite
def values_for(draw, shape, dtype):
    """Something to assign to a selection of `shape`. It mostly fits."""
    kept = [draw(st.sampled_from([length] * 8 + [1, 1, length + 1])) for length in shape]
    own = draw(st.sampled_from([kept, kept, kept[1:], [], [1, *kept]]))
    values = numbers(own, draw(st.one_of(st.just(dtype), dtypes)), draw(st.integers(10, 19)))
    form = draw(st.sampled_from(["array", "array", "list", "scalar", "odd"]))
    if form == "odd":
        return draw(st.sampled_from([300, -1, 2.5, 1j, float("nan"), 2**70, None, "7", "x", np.int64(-3)]))
    return (
        values.tolist() if form == "list" else values[()] if form == "scalar" else draw(in_any_memory(values))
    )


@given(pairs(), st.data())
def test_puts_agree_with_numpy(world, pair, data):
    a, model = pair
    for _ in range(3):
        key = data.draw(keys(a.shape))
        selected, bad_key = outcome(lambda: model[key])
        values = 1 if bad_key else data.draw(values_for(selected.shape, a.dtype))
        put = data.draw(st.sampled_from([a.__setitem__, a.put, lambda *both: a.put_async(*both).result()]))
        changed = model.copy()
        _, error = outcome(lambda: changed.__setitem__(key, values))
        model = model if error else changed
        if world.rank == data.draw(st.integers(0, world.size - 1)):
            _, found = outcome(lambda: put(key, values))
            # Where a value has two faults, either may be the one that is reported.
            assert (found is None) == (error is None), (found, error)
            assert not bad_key or found == error
        world.barrier()
        assert_same(a, model)
        world.barrier()


@given(pairs(dtypes=st.sampled_from(DTYPES[1:])), st.data())
def test_accumulates_of_all_ranks_agree_with_numpy(world, pair, data):
    a, model = pair
    key = data.draw(keys(a.shape))
    selected, error = outcome(lambda: model[key])
    if error:
        assert outcome(lambda: a.accumulate(key, 1))[1] == error
        return
    values = data.draw(in_any_memory(numbers(selected.shape[data.draw(st.integers(0, 1)) :], a.dtype, 11)))
    scale = data.draw(st.sampled_from([1, 2] + {"f": [-0.5], "c": [1j], "i": [-1], "u": []}[a.dtype.kind]))
    if data.draw(st.booleans()):
        a.accumulate(key, values, scale)
    else:
        a.accumulate_async(key, values, scale).result()
    world.barrier()
    places = np.arange(model.size).reshape(model.shape)[key]
    for _ in range(world.size):
        np.add.at(
            model.reshape(-1), np.ravel(places), np.broadcast_to(scale * values, np.shape(places)).ravel()
        )
    assert_same(a, model)


@pytest.mark.parametrize(
    "key", [5, (0, -7), (0, 0, 0), 1.0, "x", (..., ...), np.s_[::0], np.s_[1.5:], [0.5], [9], [True], 2**70]
)
def test_bad_indices_raise_what_numpy_does(key):
    a, model = farspan.zeros((5, 6)), np.zeros((5, 6))
    assert outcome(lambda: a[key])[1] == outcome(lambda: model[key])[1] is not None
    assert outcome(lambda: a.__setitem__(key, 1))[1] == outcome(lambda: model.__setitem__(key, 1))[1]


@pytest.mark.parametrize("key", [0, (0, 0), np.s_[1:3], [0, 1], np.ones((5, 6), bool)])
@pytest.mark.parametrize(
    "values", [300, -1, 1j, float("nan"), None, "x", [1, 2], [[[1] * 6]] * 3, np.ones(4, "u1")]
)
def test_bad_values_raise_what_numpy_does(key, values):
    a, model = farspan.zeros((5, 6), np.uint8), np.zeros((5, 6), np.uint8)
    expected = outcome(lambda: model.__setitem__(key, values))[1]
    assert outcome(lambda: a.__setitem__(key, values))[1][0] == expected[0]
    assert not a.any()


def test_accumulates_refuse_to_lose_a_kind():
    integers = farspan.zeros(4, np.int8)
    for values, scale in [(0.5, 1), (np.ones(4), 1), (1, 0.5), (1, [1, 2])]:
        with pytest.raises(TypeError):
            integers.accumulate(..., values, scale)
    with pytest.raises(OverflowError):
        integers.accumulate(..., 300)
    with pytest.raises(TypeError, match="booleans"):
        farspan.zeros(4, bool).accumulate(0, True)
    assert not integers.any()


def test_out_is_checked_and_converted():
    a = farspan.array(np.arange(6.0))
    assert_same(a.get(np.s_[1:3], out=np.empty(2, ">c16")), np.array([1, 2], ">c16"))
    for out, error in [
        (np.empty(5), ValueError),
        (np.empty((1, 6)), ValueError),
        (np.empty(1), ValueError),
        (np.broadcast_to(0.0, 6), ValueError),
        (np.empty(6, int), TypeError),
        ([0.0] * 6, TypeError),
    ]:
        with pytest.raises(error, match="out"):
            a.get(..., out=out)


def test_values_that_overlap_the_own_block_are_read_first(world):
    a = farspan.array(np.arange(300.0), distribution=farspan.Distribution(parts=[1]))
    if world.rank == 0:
        a[::-1] = a.local
        assert_same(a, np.arange(300.0)[::-1])
        a.get(np.s_[::-1], out=a.local)
        assert_same(a, np.arange(300.0))


def test_strided_arrays_are_not_copied(world):
    a = farspan.zeros((300, 400), complex)
    values = np.zeros((400, 600), [("gap", "u1"), ("value", complex)])["value"].T[::-2]
    if world.rank == 0:
        tracemalloc.start()
        a[...] = values
        a.accumulate(..., values)
        a.get(..., out=values)
        a[np.arange(300), :100] = values[:, :100]
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 20
        tracemalloc.stop()


def test_a_long_list_keeps_its_order(world):
    a, indices = farspan.zeros(1000, np.int32), np.random.default_rng(1).integers(-1000, 1000, 300_000)
    model, values = np.zeros(1000, np.int32), np.arange(indices.size, dtype=np.int32)
    model[indices] = values
    if world.rank == 0:
        a.put_async(indices, values).result()
        assert_same(a[indices], model[indices])


def test_a_distributed_mask_and_numpy_conversions():
    model = numbers((4, 5))
    a = farspan.array(model)
    assert_same(a[a > 2], model[model > 2])
    assert_same(np.asarray(a), model)
    assert_same(np.array(list(a)), model)
    assert (len(a), a.ndim, a.size, a.nbytes, a.T.shape) == (4, 2, 20, 160, (5, 4))
    with pytest.raises(ValueError, match="ambiguous"):
        bool(a)


def test_numpys_booleans_are_not_integers():
    assert farspan.ones((3, 3))[np.False_].shape == (0, 3, 3)


def test_indices_that_overlap_the_own_block_are_read_first(world):
    order = np.random.default_rng(0).permutation(1 << 19)
    a = farspan.array(order, distribution=farspan.Distribution(parts=[1]))
    if world.rank == 0:
        a[a.local] = np.arange(len(order))
        assert_same(a, np.argsort(order))
