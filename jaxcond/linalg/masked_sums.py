"""The sums over rows that a masked log-density and its gradient are made of, in a single pass."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import gram_of, pad_with_identity
from jaxcond.linalg.rows import scan_rows, sum_rows
from jaxcond.linalg.subsets import Tables, by_subsets
from jaxcond.linalg.tuning import block_rows, tuning


class MaskedSums(NamedTuple):
    """Below, A is a row's block of the matrix and w = A⁻¹r, both with zeros in the gaps."""

    log_determinant: Array
    quadratic: Array
    weights: Float[Array, " d"]
    excess: Float[Array, "d d"]  # wwᵀ − A⁻¹


def masked_sums(
    matrix: Float[Array, "d d"],
    mask: Bool[Array, "n d"],
    residual: Float[Array, "n d"],
    subsets: bool,
) -> MaskedSums:
    """The matrix must be positive definite, and for `subsets` also pass `inverts_safely`."""
    size, wanted = len(matrix), frozenset({"log_determinant", "quadratic", "weights"})

    def terms(real: Array, mask: Array, residual: Array) -> MaskedSums:
        mask &= real[:, None]
        residual = jnp.where(mask, residual, 0)
        if subsets:
            whole = eliminate(matrix, ["log_determinant", "inverse_root"], trust="trust")
            tables = Tables(matrix, whole["inverse_root"], whole["log_determinant"])
            results = by_subsets(wanted | {"inverse_sum"}, scan_rows, tables, mask, residual)
            inverses = results["inverse_sum"]
        else:
            results = eliminate(
                pad_with_identity(matrix, mask), wanted | {"inverse"}, residual, trust="trust"
            )
            inverses = jnp.where(mask[:, None, :], results["inverse"], 0).sum(0)
        sums = (results[name].sum(0) for name in MaskedSums._fields[:3])
        return MaskedSums._make([*sums, gram_of(results["weights"]) - inverses])

    if not subsets:
        return sum_rows(terms, (mask, residual), block_rows(size * size, at_least=16))
    # Whole chunks, since a repeated row would be counted twice.
    chunk = tuning().subset_rows
    mask, residual = (jnp.pad(x, [(0, -len(x) % chunk), (0, 0)]) for x in (mask, residual))
    return sum_rows(terms, (mask, residual), -(-block_rows(size) // chunk) * chunk)
