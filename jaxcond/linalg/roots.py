"""The Cholesky factor of A Aᵀ + N from A itself, which keeps twice the digits that the sum has."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcond.branching import largest
from jaxcond.linalg.attach import attach
from jaxcond.linalg.products import (
    diagonal,
    diagonal_matrix,
    matmul,
    matvec,
    symmetrize,
    upper_half,
)


def triangular_root(
    columns: Float[Array, "*batch m n"],
    noise: Float[Array, "*batch m m"],
    noise_root: Float[Array, "*batch m r"],
    rounding: Float[Array, "*batch m"],
) -> Float[Array, "*batch m m"]:
    """Return a lower triangle L with L Lᵀ = columns columnsᵀ + noise.

    A row that earlier rows explain to within its `rounding` gets a column of zeros. Derivatives
    come from `noise`, since its root has none where a variance is zero.
    """
    rows, rounding = lax.stop_gradient((jnp.concatenate([columns, noise_root], -1), rounding))
    upper = jnp.linalg.qr(rows.mT, mode="r")
    lower = lax.cond(
        largest(abs(diagonal(upper)) <= rounding),
        lambda: _by_gram_schmidt(rows, rounding),
        lambda: upper.mT * jnp.sign(diagonal(upper))[..., None, :],
    )
    return attach(_tangent, lower, jnp.concatenate([columns, noise], -1), columns)


def padded_inverse(lower: Float[Array, "*batch m m"]) -> Float[Array, "*batch m m"]:
    """Invert a `triangular_root`, with those of the identity in place of its zero columns."""
    filled = lower + diagonal_matrix((diagonal(lower) == 0).astype(lower.dtype))
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return lax.linalg.triangular_solve(filled, identity, left_side=True, lower=True)


def _by_gram_schmidt(rows: Array, rounding: Array) -> Array:
    """Unlike Householder's method, this spends no direction on a row that has none of its own."""
    numbers = jnp.arange(rows.shape[-2])

    def step(rows: Array, j: Array) -> tuple[Array, Array]:
        norm = jnp.linalg.norm(rows[..., j, :], axis=-1, keepdims=True)
        direction = jnp.where(norm <= rounding[..., j, None], 0, rows[..., j, :] / norm)
        column = jnp.where(
            lax.broadcast_to_rank(numbers >= j, norm.ndim), matvec(rows, direction), 0
        )
        return rows - column[..., :, None] * direction[..., None, :], column

    rows = jnp.where((jnp.linalg.norm(rows, axis=-1) <= rounding)[..., None], 0, rows)
    return jnp.moveaxis(lax.scan(step, rows, numbers)[1], 0, -1)


@jax.jit
def _tangent(change: Array, lower: Array, columns: Array) -> Array:
    d_columns, d_noise = jnp.split(change, [columns.shape[-1]], -1)
    inverse = jnp.where(diagonal(lower)[..., None] == 0, 0, padded_inverse(lower))
    # The change in L Lᵀ times L⁻ᵀ, whitening first so that nothing is squared.
    pushed = matmul(d_columns, matmul(inverse, columns).mT)
    pushed += matmul(columns, matmul(inverse, d_columns).mT)
    pushed += matmul(symmetrize(d_noise), inverse.mT)
    whitened = matmul(inverse, pushed)
    return pushed - matmul(lower, upper_half(whitened))
