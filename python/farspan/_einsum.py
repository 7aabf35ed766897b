"""Products and contractions."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from . import _array, _core, _create, _job, _patch, _values

if TYPE_CHECKING:
    from ._team import Team

Operand: TypeAlias = "_array.Array | _patch.Patch | ArrayLike"
# A patch, and a letter for each of its axes.
Term: TypeAlias = "tuple[str, _patch.Patch]"

# The most elements of a tile, for the dtypes that NumPy multiplies.
TILE_ELEMENTS = 1 << 16


def einsum(
    subscripts: str,
    *operands: Operand,
    out: _array.Array | _patch.Patch | None = None,
    alpha: complex = 1,
    beta: complex = 0,
) -> Any:
    """Collective. `numpy.einsum` of distributed arrays, patches, or NumPy arrays that all ranks have.

    The result is a distributed array, or a number if it has no axes. With `out` it computes
    `out = alpha * result + beta * out`. Operands are contracted in pairs, in NumPy's greedy order.
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a string such as 'ij,jk->ik', not {type(subscripts).__name__}")
    if not isinstance(out, _array.Array | _patch.Patch | None):
        raise TypeError(f"out must be a distributed array or a patch, not {type(out).__name__}")
    given = [as_operand(operand) for operand in operands]
    labels, result, lengths = _parse(subscripts, [operand.shape for operand in given])
    shape, dtype = tuple(lengths[label] for label in result), np.result_type(*(x.dtype for x in given))
    if out is not None and out.shape != shape:
        raise ValueError(f"the result has the shape {shape}, but out has {out.shape}")
    if out is not None and not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast the result's {dtype} to out's {out.dtype} with the rule 'same_kind'")
    if out is not None and not np.can_cast(dtype, out.dtype):
        # NumPy narrows the result, and not the operands.
        narrow = einsum(subscripts, *given).astype(out.dtype)
        return einsum("...->...", narrow, out=out, alpha=alpha, beta=beta)
    dtype = dtype if out is None else out.dtype
    scales = _values.factor(alpha, dtype), _values.factor(beta, dtype)
    team = team_of([*given, out])
    terms = [
        _without_broadcast_axes(letters, distributed(operand, dtype, team, out), lengths)
        for letters, operand in zip(labels, given, strict=True)
    ]
    if len(terms) == 1:
        terms.append(("", distributed(np.ones((), dtype), dtype, team)))
    while len(terms) > 2:
        pair = [terms.pop(at) for at in _next_pair(terms, result)]
        wanted = result + "".join(letters for letters, _ in terms)
        kept = "".join(label for label in dict.fromkeys(pair[0][0] + pair[1][0]) if label in wanted)
        terms.append((kept, _new([lengths[label] for label in kept], dtype, team)))
        _contract([*pair, terms[-1]], np.ones((), dtype), np.zeros((), dtype))
    target = _new(shape, dtype, team) if out is None else out.patch()
    _contract([*terms, (result, target)], *scales)
    return out if out is not None else target.array if shape else target.array[0]


def matmul(
    a: Operand,
    b: Operand,
    out: _array.Array | _patch.Patch | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
) -> Any:
    """Collective. `a @ b` for matrices, vectors and stacks; otherwise as `einsum`."""
    left, right = as_operand(a), as_operand(b)
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-2:][0]:
        raise ValueError(f"matmul: the shapes {left.shape} and {right.shape} do not multiply")
    rows, columns = "i" * (len(left.shape) > 1), "k" * (len(right.shape) > 1)
    subscripts = f"...{rows}j,...j{columns}->...{rows}{columns}"
    return einsum(subscripts, left, right, out=out, alpha=alpha, beta=beta)


def as_operand(operand: Operand) -> Any:
    """A patch, or else a NumPy array."""
    return operand.patch() if isinstance(operand, (_array.Array, _patch.Patch)) else np.asarray(operand)


def team_of(operands: Sequence[Any]) -> Team:
    teams = {x.patch().array.team for x in operands if isinstance(x, (_array.Array, _patch.Patch))}
    if len(teams) > 1:
        raise ValueError("the arrays belong to different teams")
    return teams.pop() if teams else _job.init()


def distributed(operand: Any, dtype: np.dtype[Any], team: Team, out: Any = None) -> _patch.Patch:
    """Collective. `operand` as a patch of `dtype` that is apart from `out`. It is copied if need be."""
    is_patch = isinstance(operand, _patch.Patch)
    if is_patch and operand.dtype == dtype:
        if out is None or operand.array._storage is not out.patch().array._storage:
            return operand  # type: ignore[no-any-return]
    if operand.shape:
        return _create.array(operand, dtype, team=team).patch()
    if is_patch:
        operand = _patch.Patch(operand.array, (range(operand.key[0], operand.key[0] + 1), *operand.key[1:]))
    return _create.array(operand if is_patch else operand[None], dtype, team=team).patch(0)


def _new(shape: Sequence[int], dtype: np.dtype[Any], team: Team) -> _patch.Patch:
    return _create.zeros(shape or 1, dtype, team=team).patch(... if shape else 0)


def _parse(subscripts: str, shapes: list[tuple[int, ...]]) -> tuple[list[str], str, dict[str, int]]:
    """The letters of each operand and of the result, with `...` spelled out, and their lengths."""
    # NumPy checks the syntax and the numbers of axes.
    np.einsum(subscripts, *(np.empty((1,) * len(shape), bool) for shape in shapes))
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    unnamed = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(unnamed)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    labels = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, unnamed, strict=True)]
    lengths: dict[str, int] = {}
    for letters, shape in zip(labels, shapes, strict=True):
        for label, length in zip(letters, shape, strict=True):
            first, known = shape[letters.index(label)], lengths.get(label, 1)
            if length != first or 1 != length != known != 1:
                name = "an axis of '...'" if label in spare else f"the index {label!r}"
                other = first if length != first else known
                raise ValueError(f"{name} has the lengths {other} and {length} in {subscripts!r}")
            lengths[label] = known if length == 1 else length
    return labels, result.replace("...", spare), lengths


def _without_broadcast_axes(letters: str, patch: _patch.Patch, lengths: dict[str, int]) -> Term:
    kept = [length == lengths[label] for label, length in zip(letters, patch.shape, strict=True)]
    key = tuple(slice(None) if is_kept else 0 for is_kept in kept)
    return "".join(itertools.compress(letters, kept)), patch.patch(key)


def _next_pair(terms: list[Term], result: str) -> list[int]:
    """The places of the two terms to contract next, the later one first."""
    subscripts = ",".join(letters for letters, _ in terms) + "->" + result
    stand_ins = [np.broadcast_to(False, patch.shape) for _, patch in terms]
    first = np.einsum_path(subscripts, *stand_ins, optimize=("greedy", 2**62))[0][1]
    return sorted(first if len(first) == 2 else (0, 1), reverse=True)


def _contract(terms: list[Term], alpha: Any, beta: Any) -> None:
    """Sets the third term to `alpha` times the product of the first two, plus `beta` times itself."""
    pattern = "{},{}->{}".format(*(letters for letters, _ in terms))
    a, b, out = (patch for _, patch in terms)
    if out.dtype.char in "fdFD":
        return _core.contract(pattern, (a, b, out), alpha.tobytes(), beta.tobytes())
    with out.array._exclusively("einsum", [a.array, b.array]):
        _contract_tiles(pattern, terms, alpha, beta)


def _contract_tiles(pattern: str, terms: list[Term], alpha: Any, beta: Any) -> None:
    """`_contract` for the dtypes that the library does not multiply. The ranks take tiles in turn."""
    (result, out), team = terms[2], terms[2][1].array.team
    lengths = {label: n for letters, patch in terms for label, n in zip(letters, patch.shape, strict=True)}
    sides = {label: max(length, 1) for label, length in lengths.items()}
    for letters, _ in terms:
        while math.prod(sides[label] for label in letters) > TILE_ELEMENTS:
            longest = max(letters, key=sides.__getitem__)
            sides[longest] = -(-sides[longest] // 2)

    def tiles(labels: Sequence[str]) -> list[dict[str, slice]]:
        cuts = ([slice(at, at + sides[n]) for at in range(0, lengths[n], sides[n])] for n in labels)
        return [dict(zip(labels, tile, strict=True)) for tile in itertools.product(*cuts)]

    def key(term: Term, tile: dict[str, slice]) -> Any:
        return *term[1].patch(tuple(tile[label] for label in term[0])).key, ...

    # Sums of float16 would round at every step.
    dtype = np.float32 if out.dtype.kind == "f" else out.dtype
    summed = tiles([label for label in lengths if label not in result])
    for tile in tiles(result)[team.rank :: team.size]:
        place = key(terms[2], tile)
        before = out.array[place]
        total = np.zeros(before.shape, dtype)
        for part in summed:
            factors = (term[1].array[key(term, tile | part)] for term in terms[:2])
            total += np.einsum(pattern, *factors, dtype=dtype)
        total *= alpha
        if beta:
            total += np.multiply(beta, before)
        out.array[place] = total
