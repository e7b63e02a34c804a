"""A masked density with covariance F Fᵀ + diag(d), and its slopes, from matrix products alone.

Each row is F z + noise. Unlike `woodbury`, this needs every d to be well above rounding.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import einsum, matmul


class FactorSums(NamedTuple):
    """The sum over rows of ½ (log det A + rᵀ A⁻¹ r), for each row's block A, and its slopes."""

    value: Array
    residual: Float[Array, " d"]  # for a change that all rows share
    noise: Float[Array, " d"]
    factor: Float[Array, "d r"]


def factor_sums(
    factor: Float[Array, "d r"],
    noise: Float[Array, " d"],
    mask: Bool[Array, "n d"],
    residual: Float[Array, "n d"],
) -> FactorSums:
    """Each row's capacitance is a masked sum of the same r × r matrices: one product gives all."""
    rank, seen = factor.shape[1], mask.astype(noise.dtype)
    residual, weighted = jnp.where(mask, residual, 0), factor / noise[:, None]
    first, second = np.triu_indices(rank)  # symmetric matrices travel as their upper triangles
    place = np.zeros((rank, rank), np.int32)
    place[first, second] = place[second, first] = np.arange(len(first))

    identity = (first == second).astype(noise.dtype)[None]
    capacitance = matmul(seen, weighted[:, first] * factor[:, second]) + identity
    solved = eliminate(
        capacitance[:, place],
        ["log_determinant", "weights", "inverse"],
        matmul(residual, weighted),
        assume_definite=True,
    )
    scores, counts = solved["weights"], seen.sum(0)  # the mean of z in each row
    # A sum of squares, where the usual difference of two quadratic forms would cancel.
    error = seen * (residual - matmul(scores, factor.T))
    squares = jnp.sum(error**2, 0)
    value = jnp.sum(counts * jnp.log(noise) + squares / noise) + jnp.sum(scores**2)

    # The covariances of z, summed over the rows that hold each column, times its loadings.
    spread = einsum("nd,nk->dk", seen, solved["inverse"][:, first, second])
    spread = jnp.sum(spread[:, place] * factor[:, None, :], -1)
    return FactorSums(
        (value + solved["log_determinant"].sum()) / 2,
        error.sum(0) / noise,
        (counts - (squares + jnp.sum(spread * factor, 1)) / noise) / (2 * noise),
        (spread - einsum("nd,nr->dr", error, scores)) / noise[:, None],
    )
