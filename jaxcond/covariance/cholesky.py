"""A covariance held as its Cholesky factor."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxcond.boundary import OK, Checked, Status, check
from jaxcond.branching import largest, select_members
from jaxcond.covariance.dense import Covariance, Evidence, Noise, Normal, Square
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.factoring import Results
from jaxcond.linalg.lapack import substitute
from jaxcond.linalg.masked import DENSITY
from jaxcond.linalg.pivoted import range_slack
from jaxcond.linalg.products import diagonal, diagonal_matrix, matmul, matvec, symmetrize
from jaxcond.linalg.roots import padded_inverse, triangular_root
from jaxcond.linalg.tolerances import MAX_ASYMMETRY, epsilon, rank_tolerance

# An exact observation is redundant if it leaves less than this power of ε of its deviation. That
# lies between the rounding of one step, ε, and what a dense matrix resolves, √ε.
REDUNDANCY_POWER = 0.6


class Cholesky(Square):
    """The covariance L Lᵀ, given by its lower-triangular factor L of shape (..., D, D).

    Densities and samples then cost O(D²) each, with no factorisation. `affine` and `observe` work
    on the factor, as a square-root filter.
    """

    def __init__(self, lower: Any) -> None:
        self._hold(lower, "lower")

    @property
    def lower(self) -> Array:
        return jnp.tril(self.matrix)

    def check(self) -> Status:
        squares = self.matrix**2
        total, above = squares.sum(-1), jnp.triu(squares, 1).sum(-1)
        infinite = ~jnp.isfinite(total).all(-1)
        return check(infinite, "The Cholesky factor holds NaN or infinity.", whole=True) + check(
            jnp.any(above > MAX_ASYMMETRY**2 * total, -1),
            "The Cholesky factor is not lower triangular. If it is an upper factor U, as SciPy "
            "returns by default, pass `Cholesky(U.T)`.",
            whole=True,
        )

    def as_matrix(self) -> Array:
        return symmetrize(matmul(self.lower, self.lower.mT))

    def variance(self) -> Checked[Array]:
        return jnp.sum(self.lower**2, -1), OK

    def root(self, volume: bool = False) -> Checked[Results]:
        zeros = jnp.zeros(self.shape[-1], self.dtype)
        extras = self.evidence(zeros, zeros)[0]._asdict() if volume else {}
        return {"root": self.lower} | extras, OK

    def evidence(self, residual: Array, centre: Array) -> Checked[Evidence]:
        lower, size = self.lower, self.shape[-1]
        tolerance = rank_tolerance(size, lower.dtype)
        singular = jnp.any(diagonal(lower) ** 2 <= tolerance**2 * jnp.sum(lower**2, -1), -1)

        def by_substitution(lower: Array) -> Evidence:
            log_determinant = 2 * jnp.sum(jnp.log(abs(diagonal(lower))), -1)
            quadratic = jnp.sum(substitute(lower, residual) ** 2, -1)
            rank = jnp.full_like(log_determinant, size, jnp.int32)
            return Evidence(log_determinant, rank, quadratic, quadratic < 0)

        def with_singular() -> Evidence:
            identity = jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), lower.shape)
            regular = by_substitution(select_members(singular, identity, lower))
            dense = eliminate(matmul(lower, lower.mT), DENSITY, residual, centre=centre)
            pairs = zip(Evidence.of(dense), regular, strict=True)
            return Evidence(*(jnp.where(singular, a, b) for a, b in pairs))

        return lax.cond(largest(singular), with_singular, lambda: by_substitution(lower)), OK

    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Checked[Array]:
        return matvec(self.lower, normal((*shape, self.shape[-1]))), OK

    def carried(self) -> Checked[Covariance]:
        return self, OK

    def times(self, matrix: Array) -> Array:
        return matmul(matmul(matrix, self.lower), self.lower.mT)

    def mapped(
        self, matrix: Array, noise: Noise, to_invert: bool = False
    ) -> tuple[Covariance, Array]:
        frozen, added = lax.stop_gradient(noise.cov), noise.as_matrix()
        if frozen.ndim == 1:
            own = {"root": diagonal_matrix(jnp.sqrt(frozen)), "fault": jnp.int8(0)}
        else:
            own = eliminate(frozen, ["root"])
        root = own["root"] if noise.loading is None else matmul(noise.loading, own["root"])
        share = jnp.where(
            to_invert & (diagonal(added) == 0),
            epsilon(self.dtype) ** REDUNDANCY_POWER,
            rank_tolerance(1, self.dtype),
        )
        rounding = share * jnp.sqrt(matvec(matrix**2, self.variance()[0]) + diagonal(added))
        parts = matmul(matrix, self.lower), added, root
        columns, added, root = (jnp.broadcast_to(x, (*rounding.shape, x.shape[-1])) for x in parts)
        return Cholesky(triangular_root(columns, added, root, rounding)), own["fault"]

    def whitening(self, residual: Array, centre: Array, full: bool) -> Checked[Results]:
        inverse, kept = padded_inverse(self.matrix), diagonal(self.matrix) != 0
        # Where a pivot is zero, substitution leaves what the earlier coordinates cannot explain.
        slack = range_slack(jnp.sqrt(self.variance()[0]), residual, centre, self.shape[-1])
        contradictory = jnp.any(~kept & (abs(matvec(inverse, residual)) > slack), -1)
        results = self.evidence(residual, centre)[0]._asdict() if full else {}
        inverse_root = jnp.where(kept[..., None], inverse, 0).mT
        return results | {"inverse_root": inverse_root, "contradictory": contradictory}, OK
