"""A square root that is continuous in the matrix, singular or not.

Cholesky's factor is not: past a tiny pivot, whole columns follow the rounding, and pivoting swaps
them. So a nearly singular matrix takes the exact root that lies closest to the factor of a
slightly raised matrix. The raise fades to nothing where Cholesky's factor becomes safe.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int8

from jaxcond.branching import largest
from jaxcond.linalg.attach import attach, with_value
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import diagonal, diagonal_matrix, matmul, symmetrize
from jaxcond.linalg.tolerances import epsilon, rank_tolerance
from jaxcond.linalg.validity import Fault

# The raise, as a power of ε, which starts when the correlations have an eigenvalue that small.
# More steadies rougher matrices, such as Schur complements; less keeps more on the fast path.
RAISE_POWER = 0.55


def smooth_root(
    matrix: Float[Array, "*batch d d"], flag_doubt: bool = False
) -> tuple[Float[Array, "*batch d d"], Int8[Array, "*batch"]]:
    """Return R with R Rᵀ the matrix, and its `Fault`. `flag_doubt` is as for `eliminate`."""
    size, variance = matrix.shape[-1], diagonal(matrix)
    scale = jnp.sqrt(jnp.where(variance > 0, variance, 1))
    weights = np.random.default_rng(0).uniform(0.5, 1.5, size) * (-1.0) ** np.arange(size)
    probe = scale * lax.broadcast_to_rank(weights.astype(matrix.dtype), scale.ndim)
    plain = eliminate(matrix, ["root", "quadratic"], probe, flag_doubt=flag_doubt)
    # The probe's quadratic form is about one over the least eigenvalue.
    limit = epsilon(matrix.dtype) ** RAISE_POWER
    doubtful = (plain["rank"] < size) | (limit * plain["quadratic"] > 1)
    if flag_doubt:
        return plain["root"], jnp.where(doubtful, jnp.int8(Fault.DOUBTFUL), plain["fault"])

    @jax.checkpoint
    def rotated(matrix: Array, scale: Array, root: Array, quadratic: Array) -> Array:
        least = (plain["rank"] == size) / jnp.maximum(quadratic, 1 / limit)
        lift = jnp.maximum(limit, 4 * rank_tolerance(size, matrix.dtype)) * (1 - least / limit) ** 2
        correlation = symmetrize(matrix) / (scale[..., :, None] * scale[..., None, :])
        unit_root = lax.stop_gradient(root / scale[..., None])
        return _closest_root(correlation, unit_root, lift) * scale[..., None]

    arrays = matrix, scale, plain["root"], plain["quadratic"]
    return lax.cond(largest(doubtful), rotated, lambda *x: x[2], *arrays), plain["fault"]


def _closest_root(correlation: Array, root: Array, lift: Array) -> Array:
    """Return L (L⁻¹ C L⁻ᵀ)^½, for the Cholesky factor L of C + lift · I.

    Values come from the `root` of C, in which rounding has left no negative eigenvalue.
    """
    cleaned = with_value(correlation, matmul(root, root.mT))
    raised = cleaned + diagonal_matrix(jnp.broadcast_to(lift[..., None], root.shape[:-1]))
    factor = eliminate(raised, ["root", "inverse_root"], assume_definite=True)
    whitening = factor["inverse_root"]
    identity = diagonal_matrix(jnp.ones_like(root[..., 0]))
    formula = identity - lift[..., None, None] * matmul(whitening.mT, whitening)
    lower = lax.stop_gradient(factor["root"])  # substitution is more accurate than the inverse
    whitened = lax.linalg.triangular_solve(lower, root, left_side=True, lower=True)
    values, vectors = jnp.linalg.eigh(matmul(whitened, whitened.mT))
    kept = values > rank_tolerance(root.shape[-1], root.dtype)  # so exact constraints stay exact
    roots = jnp.sqrt(jnp.where(kept, values, 0))
    symmetric = matmul(vectors * roots[..., None, :], vectors.mT)
    return matmul(factor["root"], attach(_root_tangent, symmetric, formula, vectors, roots))


def _root_tangent(change: Array, root: Array, vectors: Array, roots: Array) -> Array:
    """Solve S X + X S = change. Implicit differentiation leaves the eigenvectors fixed."""
    sums = roots[..., :, None] + roots[..., None, :]

    def solve(_: object, side: Array) -> Array:
        turned = matmul(vectors.mT, matmul(side, vectors))
        return matmul(vectors, matmul(turned / jnp.where(sums > 0, sums, jnp.inf), vectors.mT))

    return lax.custom_linear_solve(
        lambda x: matmul(root, x) + matmul(x, root), change, solve, symmetric=True
    )
