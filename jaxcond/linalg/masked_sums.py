"""A masked log-density and the moments of the completed rows, summed in a single pass."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.masked import DENSITY, side_by_side
from jaxcond.linalg.products import gram_of, matmul, matvec
from jaxcond.linalg.rows import scan_rows, sum_rows
from jaxcond.linalg.subsets import Tables, by_subsets, subset_rows
from jaxcond.linalg.tuning import Block, by_platform

SUMMED = DENSITY | {"weights", "inverse_sum"}


class MaskedSums(NamedTuple):
    """Below, A is a row's block of the matrix M, and s = M A⁻¹ r is its residual r, completed."""

    log_determinant: Array
    quadratic: Array
    shift: Float[Array, " d"]  # s
    excess: Float[Array, "d d"]  # s sᵀ − M A⁻¹ M


def masked_sums(
    matrix: Float[Array, "d d"],
    mask: Bool[Array, "n d"],
    residual: Float[Array, "n d"],
    subsets: bool,
) -> MaskedSums:
    """The matrix must be positive definite, and for `subsets` also pass `inverts_safely`."""
    size = len(matrix)

    def terms(real: Array, mask: Array, residual: Array) -> MaskedSums:
        mask &= real[:, None]
        return (_by_subsets if subsets else _padded)(matrix, mask, jnp.where(mask, residual, 0))

    if not subsets:
        return sum_rows(terms, (mask, residual), Block(size * size, matrix.dtype, at_least=16))

    def in_whole_chunks(sizes: tuple[int, int]) -> MaskedSums:
        """Pad with empty rows, since a repeated one would be counted twice."""
        chunk, block = sizes
        rows = tuple(jnp.pad(x, [(0, -len(x) % chunk), (0, 0)]) for x in (mask, residual))
        return sum_rows(terms, rows, -(-block // chunk) * chunk)

    def sizes() -> tuple[int, int]:
        chunk = subset_rows(SUMMED, size, matrix.dtype)
        return min(len(mask), chunk), Block(size, matrix.dtype).rows()

    return by_platform(sizes, in_whole_chunks)


def _by_subsets(matrix: Array, mask: Array, residual: Array) -> MaskedSums:
    whole = eliminate(matrix, ["log_determinant", "inverse_root"], assume_definite=True)
    tables = Tables(matrix, whole["inverse_root"], whole["log_determinant"])
    results = by_subsets(SUMMED, scan_rows, tables, mask, residual)
    excess = gram_of(results["weights"]) - results["inverse_sum"]
    return MaskedSums(
        results["log_determinant"].sum(),
        results["quadratic"].sum(),
        matvec(matrix, results["weights"].sum(0)),
        matmul(matrix, matmul(excess, matrix)),
    )


def _padded(matrix: Array, mask: Array, residual: Array) -> MaskedSums:
    """No inverse is formed, so this keeps the smallest eigenvalues of a nearly singular matrix."""
    zeros = jnp.zeros((len(mask), *matrix.shape), matrix.dtype)
    joint, blocks = side_by_side(matrix, mask, jnp.ones_like(mask), zeros)
    results = eliminate(
        joint, DENSITY | {"shift", "schur"}, residual, blocks=blocks, assume_definite=True
    )
    sums = (results[name].sum(0) for name in MaskedSums._fields[:3])
    return MaskedSums._make([*sums, gram_of(results["shift"]) + results["schur"].sum(0)])
