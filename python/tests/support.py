"""Random arrays and indices, and running a program as a job."""

import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import farspan

DTYPES = [np.dtype(code) for code in "?bBhHiIlLefdFD"]
dtypes = st.sampled_from(DTYPES)
shapes = st.one_of(
    hnp.array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=7),
    hnp.array_shapes(min_dims=1, max_dims=7, min_side=0, max_side=3),
    # Rows this long are moved as patches under an index array.
    st.tuples(st.integers(1, 5), st.integers(130, 140), st.integers(1, 3)),
)


def numbers(shape, dtype=float, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    real, imaginary = np.random.default_rng(seed).integers(0, 6, (2, *shape))
    values = (
        real + 1j * imaginary
        if np.dtype(dtype).kind == "c"
        else real % 2
        if dtype == np.dtype(bool)
        else real
    )
    return np.array(values, dtype)


def assert_same(found, expected):
    if isinstance(found, farspan.Array):
        found = found[...]
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)


@st.composite
def distributions(draw, shape):
    kind = draw(st.sampled_from(["blocks", "cyclic", "lengths"]))
    if kind == "cyclic":
        return farspan.Distribution(cyclic=[draw(st.integers(1, 3)) for _ in shape])
    if kind == "blocks":
        return None
    axis, lengths = draw(st.integers(0, len(shape) - 1)), [[length] for length in shape]
    cuts = draw(st.lists(st.integers(0, shape[axis]), max_size=farspan.init().size - 1))
    lengths[axis] = np.diff([0, *sorted(cuts), shape[axis]])
    return farspan.Distribution(lengths=lengths)


@st.composite
def pairs(draw, shapes=shapes, dtypes=dtypes):
    """A distributed array, perhaps a transposed view, and a NumPy array with the same elements."""
    shape = draw(shapes)
    model = numbers(shape, draw(dtypes), draw(st.integers(0, 9)))
    axes = draw(st.permutations(range(len(shape))))
    stored = model.transpose(np.argsort(axes))
    return farspan.array(stored, distribution=draw(distributions(stored.shape))).transpose(axes), model


@st.composite
def keys(draw, shape):
    """Any mixture of NumPy's kinds of index. Some are mistakes."""
    if draw(st.integers(0, 3)) == 0:
        return draw(hnp.basic_indices(shape, allow_newaxis=True))
    listed = draw(hnp.array_shapes(min_dims=1, max_dims=2, min_side=1, max_side=3))
    kinds = ["slice"] * 3 + ["all"] * 3 + ["array"] * 3 + ["integer", "mask", "new", "flag", "..."]
    key, axis = [], 0
    while axis < len(shape) and draw(st.integers(0, 9)) < 9:
        kind, length = draw(st.sampled_from(kinds)), shape[axis]
        slack = int(draw(st.integers(0, 19)) == 19 or length == 0)
        indices, axes = st.integers(-length - slack, length - 1 + slack), 1
        if kind == "slice":
            entry = draw(st.slices(length))
        elif kind == "integer":
            entry = draw(st.sampled_from([int, np.int16, np.array]))(draw(indices))
        elif kind == "array":
            own = draw(st.sampled_from([listed, listed[-1:], (1,)]))
            entry = draw(hnp.arrays(draw(st.sampled_from([np.intp, np.int16])), own, elements=indices))
            entry = entry.tolist() if draw(st.booleans()) else entry
        elif kind == "mask":
            axes = draw(st.integers(1, 2))
            entry = numbers(shape[axis : axis + axes], bool, draw(st.integers(0, 9)))
        elif kind == "...":
            entry, axes = ..., draw(st.integers(0, 2))
        else:
            entry, axes = {"all": (slice(None), 1), "new": (None, 0), "flag": (draw(st.booleans()), 0)}[kind]
        key.append(entry)
        axis += axes
    return tuple(key)


@st.composite
def in_any_memory(draw, values):
    """A copy of `values` whose axes are in any order and direction, perhaps unaligned and with gaps."""
    axes = draw(st.permutations(range(values.ndim)))
    record = np.dtype([("gap", "u1", (draw(st.sampled_from([0, 1, 3, 16])),)), ("value", values.dtype)])
    memory = np.zeros([values.shape[axis] for axis in axes], record)["value"]
    steps = [slice(None, None, draw(st.sampled_from([1, -1]))) for _ in axes]
    copy = memory.transpose(np.argsort(axes).astype(int))[(*steps, ...)]
    copy[...] = values
    return copy


def outcome(call):
    """What `call` returns, or the type and text of what it raises."""
    try:
        return call(), None
    except (IndexError, ValueError, TypeError, OverflowError, Warning) as error:
        return None, (type(error), str(error))


class Job:
    """`program` on several ranks, after the usual imports and `init`."""

    def __init__(self, program, ranks=2, launcher=None, start="world = farspan.init()", **variables):
        header = f"import os, signal, sys, threading, time\nimport numpy as np\nimport farspan\n{start}\n"
        code = header + f"assert world.size == {ranks}\n" * ("world =" in start) + textwrap.dedent(program)
        command = [sys.executable, "-m", "farspan", "-n", str(ranks)]
        self.process = subprocess.Popen(
            [*(command if launcher is None else [*launcher, sys.executable]), "-c", code],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, status=0):
        """Its sorted lines of output, and its errors."""
        try:
            output, errors = self.process.communicate(timeout=120)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            raise
        assert self.process.returncode == status, errors
        return sorted(output.splitlines()), errors
