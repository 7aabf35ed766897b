"""Arithmetic, contractions and solvers against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import assert_same, dtypes, numbers, outcome, pairs

import farspan
from farspan import linalg


@given(
    hnp.mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=3, min_side=0, max_side=6), st.data()
)
def test_ufuncs_agree_with_numpy(shapes, data):
    (a, x), (b, y) = (data.draw(pairs(st.just(shape))) for shape in shapes.input_shapes)
    ufunc = data.draw(
        st.sampled_from([np.add, np.subtract, np.multiply, np.maximum, np.less, np.bitwise_and])
    )
    b, y = data.draw(st.sampled_from([(b, y), (b.patch(), y), (y, y), (2, 2), (0.5, 0.5)]))
    expected, error = outcome(lambda: ufunc(y, x))
    found, found_error = outcome(lambda: ufunc(b, a))
    assert found_error == error
    if not error:
        assert isinstance(found, farspan.Array)
        assert_same(found, expected)


@given(pairs())
def test_reductions_agree_with_numpy(pair):
    a, model = pair
    for reduce in np.sum, np.min, np.max, np.any, np.all, np.argmin, np.argmax:
        (expected, error), (found, found_error) = outcome(lambda: reduce(model)), outcome(lambda: reduce(a))
        assert found_error == error
        if not error:
            np.testing.assert_allclose(found, expected, rtol=0.01 * (a.dtype == np.float16), strict=True)


def test_operators_in_place_may_read_their_target():
    model = numbers((9, 9))
    a = same = farspan.array(model)
    for array in a, model:
        array += array.T
        array *= np.arange(9.0)[:, None]
        array -= 1
    assert a is same
    assert_same(-a / 2, -model / 2)
    assert_same(divmod(a, 4)[1], model % 4)
    with pytest.raises(TypeError):
        a *= 1j
    with pytest.raises(ValueError, match="broadcast"):
        a += np.ones((2, 9, 9))


@st.composite
def contractions(draw):
    lengths = {label: draw(st.sampled_from([1, 2, 2, 3, 4, 5, 5, 0])) for label in "ijkAb"}
    terms = draw(st.lists(st.text("ijkAb", min_size=1, max_size=3), min_size=1, max_size=3))
    labels = draw(st.permutations(sorted(set("".join(terms)))))
    result = draw(
        st.sampled_from(["", *("->" + "".join(labels[:count]) for count in range(len(labels) + 1))])
    )
    dtype = draw(st.one_of(st.sampled_from([np.dtype(code) for code in "fdFD"]), dtypes))
    kinds = st.sampled_from([dtype, dtype, np.dtype(bool)])
    return ",".join(terms) + result, [draw(pairs(st.just(tuple(map(lengths.get, t))), kinds)) for t in terms]


@given(contractions())
def test_einsum_agrees_with_numpy(contraction):
    subscripts, operands = contraction
    arrays, models = zip(*operands)
    found, expected = farspan.einsum(subscripts, *arrays), np.einsum(subscripts, *models)
    if expected.dtype == np.float16:
        np.testing.assert_allclose(found, expected, rtol=0.01)
    else:
        assert_same(found, expected)


@given(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=4), st.data())
def test_matmul_agrees_with_numpy(shapes, data):
    (a, x), (b, y) = (data.draw(pairs(st.just(shape))) for shape in shapes.input_shapes)
    assert_same(a @ b, x @ y)
    assert_same(x @ b, x @ y)


@pytest.mark.parametrize("dtype", [float, np.complex64, np.int64])
def test_patches_and_scales(dtype):
    x, y = numbers((300, 280), dtype), numbers((320, 310), dtype, 1)
    a, c = farspan.array(x), farspan.array(y)
    out = c.patch(np.s_[10:, ::-1]).patch(np.s_[:280, 30:])
    assert farspan.matmul(a.T, a, out, alpha=2, beta=3) is out
    y[10:290, 279::-1] = 2 * x.T @ x + 3 * y[10:290, 279::-1]
    assert_same(c, y)
    farspan.einsum("ij,->ji", a.patch(np.s_[:4, :6]), a.patch((2, 3)), out=a.patch(np.s_[:6, :4]), beta=1)
    x[:6, :4] += x[:4, :6].T * x[2, 3]
    assert_same(a, x)


@pytest.mark.parametrize(
    ("subscripts", "text"),
    [
        ("ij,jk->ik", "'j' has the lengths 3 and 2"),
        ("ii,jk", "'i'"),
        ("ij,kl->z", "'z'"),
        ("i,jk", "dimensions"),
    ],
)
def test_a_bad_contraction_names_its_fault(subscripts, text):
    a = farspan.zeros((2, 3))
    with pytest.raises(ValueError, match=text):
        farspan.einsum(subscripts, a, a)


@pytest.mark.parametrize("dtype", [np.float32, float, np.complex64, complex, int])
def test_solvers_and_norms_agree_with_numpy(dtype):
    x, y = numbers((11, 11), dtype), numbers((11, 3), dtype, 1)
    definite = x @ x.conj().T + 20 * np.eye(11, dtype=dtype)
    a, b, s = farspan.array(x), farspan.array(y), farspan.array(definite)

    def close(found, expected):
        tolerance = np.finfo(expected.dtype).eps ** 0.5
        np.testing.assert_allclose(np.asarray(found), expected, rtol=tolerance, atol=tolerance, strict=True)

    close(linalg.solve(a.T, b), np.linalg.solve(x.T, y))
    close(linalg.solve(s, b.patch(np.s_[:, 1]), assume_a="pos"), np.linalg.solve(definite, y[:, 1]))
    close(linalg.cholesky(s), np.linalg.cholesky(definite))
    values, vectors = linalg.eigh(s)
    close(values, np.linalg.eigvalsh(definite))
    close(s @ vectors, vectors[...] * values)
    values, vectors = linalg.eigh(x + x.conj().T, s)
    close((a + np.conj(a.T)) @ vectors, (s @ vectors)[...] * values)
    close(linalg.vdot(a, s), np.vdot(x, definite) * 1.0)
    for order in None, 1, np.inf:
        close(linalg.norm(b, order), np.linalg.norm(y, order))
        close(linalg.norm(b.patch(2), order), np.linalg.norm(y[2], order))
    if dtype is not int:
        linalg.symmetrize(a)
        close(a, (x + x.T) / 2)


def test_bad_matrices_raise_on_every_rank():
    singular = farspan.ones((4, 4))
    for call in (
        lambda: linalg.solve(singular, np.ones(4)),
        lambda: linalg.cholesky(-singular),
        lambda: linalg.eigh(singular, -singular),
        lambda: linalg.eigh(farspan.ones((4, 3))),
    ):
        with pytest.raises(np.linalg.LinAlgError):
            call()
    with pytest.raises(ValueError):
        linalg.solve(np.eye(4), np.ones(3))
    with pytest.raises(ValueError, match="do not multiply"):
        singular @ np.ones(1)


def test_a_narrower_out_takes_the_result_of_the_wider_operands():
    a, b = farspan.full((2, 2), 2.0**200), farspan.full((2, 2), 2.0**-200)
    assert_same(np.matmul(a, b, out=farspan.zeros((2, 2), "f4")), np.full((2, 2), 2, "f4"))
