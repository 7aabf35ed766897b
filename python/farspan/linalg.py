"""Linear algebra on distributed matrices, named as in `numpy.linalg`.

Every function is collective, and takes distributed arrays, patches, or NumPy arrays that all ranks
have. The solvers compute in double precision, on one rank, and raise `numpy.linalg.LinAlgError` on
every rank for a singular or indefinite matrix.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _array, _core, _create, _einsum, _patch

__all__ = ["cholesky", "eigh", "norm", "solve", "symmetrize", "vdot"]

_VECTOR_NORMS: dict[Any, str] = {None: "euclidean", 2: "euclidean", 1: "sum", math.inf: "max"}
_MATRIX_NORMS: dict[Any, str] = {None: "euclidean", "fro": "euclidean", 1: "columns", math.inf: "rows"}


def norm(a: _einsum.Operand, ord: float | Literal["fro"] | None = None) -> np.floating[Any]:
    """The norm of a vector or a matrix. `ord` is None, 1, `inf`, 2 for a vector or "fro" for a matrix."""
    (patch,), dtype = _operands([a])
    kinds = {1: _VECTOR_NORMS, 2: _MATRIX_NORMS}.get(len(patch.shape), {None: "euclidean"})
    if ord not in kinds:
        raise ValueError(f"for the shape {patch.shape}, ord must be one of {list(kinds)}, not {ord!r}")
    return np.finfo(dtype).dtype.type(_core.norm(patch, kinds[ord]))  # type: ignore[no-any-return]


def vdot(a: _einsum.Operand, b: _einsum.Operand) -> np.inexact[Any]:
    """The sum of `conj(a) * b`, for arrays of one shape."""
    (left, right), dtype = _operands([a, b])
    return np.frombuffer(_core.vdot(left, right), dtype)[0]  # type: ignore[no-any-return]


def symmetrize(a: _array.Array | _patch.Patch) -> None:
    """Replaces a square matrix of floats by `(a + a.T) / 2`."""
    if not isinstance(a, (_array.Array, _patch.Patch)) or a.dtype.char not in "fdFD":
        raise TypeError(f"symmetrize takes a distributed array of single or double precision, not {a!r}")
    _check_square(a.patch())
    _core.symmetrize(a.patch())


def cholesky(a: _einsum.Operand) -> _array.Array:
    """The lower triangular `l` with `l @ conj(l.T) == a`, for a positive definite matrix."""
    (matrix,), dtype = _operands([a], square=1)
    factor = _create.array(matrix)
    _core.cholesky(factor.patch())
    return _narrow(factor, dtype)


def solve(a: _einsum.Operand, b: _einsum.Operand, *, assume_a: Literal["gen", "pos"] = "gen") -> _array.Array:
    """The vector or matrix `x` with `a @ x == b`. It uses LU, or Cholesky if `assume_a` is "pos"."""
    if assume_a not in ("gen", "pos"):
        raise ValueError(f"assume_a must be 'gen' or 'pos', not {assume_a!r}")
    (matrix, right), dtype = _operands([a, b], square=1)
    solution = _create.array(right)
    _core.solve(matrix, solution.patch(), assume_a == "pos")
    return _narrow(solution, dtype)


def eigh(a: _einsum.Operand, b: _einsum.Operand | None = None) -> tuple[NDArray[Any], _array.Array]:
    """The ascending eigenvalues of a Hermitian matrix, on every rank, and its eigenvectors as columns.

    With a positive definite `b` it solves `a @ v == w * (b @ v)`, as `scipy.linalg.eigh` does.
    """
    patches, dtype = _operands([a] if b is None else [a, b], square=2)
    values, storage = _core.eigh(patches[0], None if b is None else patches[1])
    vectors = _array.Array(storage, patches[0].array.team, _create.Distribution())
    return np.array(values, np.finfo(dtype).dtype), _narrow(vectors, dtype)


def _operands(operands: list[Any], square: int = 0) -> tuple[list[_patch.Patch], np.dtype[Any]]:
    """Patches of one floating-point type, and the result's dtype. A solver's first `square` operands
    are square matrices, and all of its operands have double precision."""
    given = [_einsum.as_operand(operand) for operand in operands]
    for matrix in given[:square]:
        _check_square(matrix)
    dtype = np.result_type(np.float32, *(x.dtype if x.dtype.kind in "fc" else float for x in given))
    working, team = np.result_type(dtype, np.float64) if square else dtype, _einsum.team_of(given)
    return [_einsum.distributed(operand, working, team) for operand in given], dtype


def _check_square(matrix: Any) -> None:
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
        raise np.linalg.LinAlgError(f"a square matrix is needed, not the shape {matrix.shape}")


def _narrow(result: _array.Array, dtype: np.dtype[Any]) -> _array.Array:
    return result if result.dtype == dtype else result.astype(dtype)
