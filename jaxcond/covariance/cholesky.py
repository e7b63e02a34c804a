"""A covariance held as its Cholesky factor."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxcond.branching import largest, select_members
from jaxcond.covariance.base import Evidence, as_square
from jaxcond.covariance.dense import Square, as_evidence
from jaxcond.errors import poison, report
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.lapack import substitute
from jaxcond.linalg.masked import DENSITY
from jaxcond.linalg.products import diagonal, matmul, symmetrize
from jaxcond.linalg.tolerances import MAX_ASYMMETRY, rank_tolerance


class Cholesky(Square):
    """The covariance L Lᵀ, given by its lower-triangular factor L of shape (..., D, D).

    Densities and samples then cost O(D²) each, with no factorisation.
    """

    def __init__(self, lower: Any) -> None:
        self.matrix = as_square(lower, "lower")

    def root(self) -> Array:
        squares = self.matrix**2
        total, above = squares.sum(-1), jnp.triu(squares, 1).sum(-1)
        bad = report(~jnp.isfinite(total).all(-1), "The Cholesky factor holds NaN or infinity.")
        bad |= report(
            jnp.any(above > MAX_ASYMMETRY**2 * total, -1),
            "The Cholesky factor is not lower triangular. If it is an upper factor U, as SciPy "
            "returns by default, pass `Cholesky(U.T)`.",
        )
        return poison(jnp.tril(self.matrix), bad, 2)

    def as_matrix(self) -> Array:
        lower = self.root()
        return symmetrize(matmul(lower, lower.mT))

    def variance(self) -> Array:
        return jnp.sum(self.root() ** 2, -1)

    def evidence(self, residual: Array, centre: Array) -> Evidence:
        lower, size = self.root(), self.shape[-1]
        tolerance = rank_tolerance(size, lower.dtype)
        singular = jnp.any(diagonal(lower) ** 2 <= tolerance**2 * jnp.sum(lower**2, -1), -1)

        def by_substitution(lower: Array) -> Evidence:
            log_determinant = 2 * jnp.sum(jnp.log(abs(diagonal(lower))), -1)
            quadratic = jnp.sum(substitute(lower, residual) ** 2, -1)
            rank = jnp.full_like(log_determinant, size, jnp.int32)
            return Evidence(log_determinant, rank, quadratic, quadratic < 0)

        def with_singular_members() -> Evidence:
            identity = jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), lower.shape)
            regular = by_substitution(select_members(singular, identity, lower))
            dense = eliminate(matmul(lower, lower.mT), DENSITY, residual, centre=centre)
            pairs = zip(as_evidence(dense), regular, strict=True)
            return Evidence(*(jnp.where(singular, a, b) for a, b in pairs))

        return lax.cond(largest(singular), with_singular_members, lambda: by_substitution(lower))
