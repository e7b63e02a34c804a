"""A covariance held as a few factors plus a diagonal."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcond.covariance.base import Evidence, Normal, Structure
from jaxcond.errors import poison, report
from jaxcond.inputs import as_floats
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import aligned, diagonal_matrix, einsum, matmul, matvec, symmetrize
from jaxcond.linalg.woodbury import Woodbury, woodbury


class LowRank(Structure):
    """The covariance F Fᵀ + diag(d), for a `factor` (..., D, r) and a `diagonal` (..., D).

    Conditioning, imputation, marginals, densities and samples cost O(D r²) and never form a
    D × D array. The diagonal may be a single number, and may hold zeros.
    """

    factor: Float[Array, "*#batch d r"]
    diagonal: Float[Array, "*#batch d"]

    def __init__(self, factor: Any, diagonal: Any) -> None:
        self.factor = as_floats(factor, "factor")
        diagonal = as_floats(diagonal, "diagonal", self.factor.dtype)
        if diagonal.ndim == 0 and self.factor.ndim >= 2:
            library = jnp if isinstance(diagonal, jax.Array) else np
            diagonal = library.full(self.factor.shape[-2], diagonal, self.factor.dtype)
        self.diagonal = diagonal
        if self.factor.ndim < 2 or diagonal.shape[-1] != self.factor.shape[-2]:
            raise ValueError(
                "`LowRank` needs a factor of shape (..., D, r) and a diagonal of shape (..., D), "
                f"but got {self.factor.shape} and {diagonal.shape}."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.factor.shape[:-1], self.diagonal.shape)

    def _bad(self) -> Array:
        total = jnp.sum(self.factor, (-2, -1)) + jnp.sum(self.diagonal, -1)
        bad = report(~jnp.isfinite(total), "The low-rank covariance holds NaN or infinity.")
        return bad | report(
            jnp.any(self.diagonal < 0, -1),
            "The low-rank covariance has a negative diagonal entry, but these are variances.",
        )

    def _solve(self, mask: Array, values: Array, centre: Array) -> Woodbury:
        mask, (values, centre) = jnp.asarray(mask), aligned(values, centre)
        residual = jnp.where(mask, values, centre)
        residual, centre = aligned(residual, centre)
        solved = woodbury(self.factor, self.diagonal, mask, residual - centre, centre)
        bad = self._bad()
        return solved._replace(
            log_determinant=poison(solved.log_determinant, bad),
            mean=poison(solved.mean, bad, 1),
            root=poison(solved.root, bad, 2),
        )

    def _everything(self) -> Array:
        return jnp.ones(self.shape[-1], bool)

    def _root_given(self, mask: Array) -> Array:
        zeros = jnp.zeros(self.shape[-1], self.factor.dtype)
        return self._solve(mask, zeros, zeros).root

    def as_matrix(self) -> Array:
        parts = symmetrize(matmul(self.factor, self.factor.mT)), diagonal_matrix(self.diagonal)
        return poison(jnp.add(*aligned(*parts)), self._bad(), 2)

    def variance(self) -> Array:
        return poison(jnp.add(*aligned(jnp.sum(self.factor**2, -1), self.diagonal)), self._bad(), 1)

    def _part(self, indices: Indices) -> "LowRank":
        return LowRank(indices.take(self.factor, -2), indices.take(self.diagonal))

    def marginal(self, indices: Indices) -> Structure:
        part = self._part(indices)
        return LowRank(part.factor, poison(part.diagonal, part._bad(), 1))

    def evidence(self, residual: Array, centre: Array) -> Evidence:
        solved = woodbury(self.factor, self.diagonal, self._everything(), residual, centre)
        return Evidence(poison(solved.log_determinant, self._bad()), *solved[1:4])

    def masked_evidence(self, mask: Array, values: Array, centre: Array) -> Evidence:
        return Evidence(*self._solve(mask, values, centre)[:4])

    def split(
        self, observed: Indices, rest: Indices, residual: Array, centre: Array
    ) -> tuple[Array, Structure, Array]:
        seen, other, bad = self._part(observed), self._part(rest), self._bad()
        solved = woodbury(seen.factor, seen.diagonal, seen._everything(), residual, centre)
        schur = LowRank(matmul(other.factor, poison(solved.root, bad, 2)), other.diagonal)
        return poison(matvec(other.factor, solved.mean), bad, 1), schur, solved.contradictory

    def complete(self, mask: Array, values: Array, centre: Array) -> tuple[Array, Array]:
        solved = self._solve(mask, values, centre)
        filled = jnp.add(*aligned(centre, matvec(self.factor, solved.mean)))
        return poison(jnp.where(mask, values, filled), self._bad(), 1), solved.contradictory

    def given(self, mask: Array) -> Structure:
        factor = jnp.where(mask[..., None], 0, matmul(self.factor, self._root_given(mask)))
        return LowRank(factor, jnp.where(mask, 0, self.diagonal))

    def variance_given(self, mask: Array) -> Array:
        root = self._root_given(mask)
        shared = einsum("...di,...dj,...ij->...d", self.factor, self.factor, matmul(root, root.mT))
        return jnp.where(mask, 0, jnp.add(*aligned(jnp.maximum(shared, 0), self.diagonal)))

    def leave_one_out(self, residual: Array, centre: Array) -> tuple[Array, Array, Array]:
        # The precision's diagonal and Σ⁻¹ residual are derivatives of the density's two parts.
        def total(diagonal: Array, residual: Array, part: str) -> tuple[Array, Array]:
            solved = woodbury(self.factor, diagonal, self._everything(), residual, centre)
            return getattr(solved, part).sum(), solved.rank

        diagonal = jnp.broadcast_to(self.diagonal, self.shape)
        residual = jnp.broadcast_to(residual, jnp.broadcast_shapes(residual.shape, self.shape))
        precision, rank = jax.grad(total, has_aux=True)(diagonal, residual, "log_determinant")
        pull, _ = jax.grad(total, 1, has_aux=True)(diagonal, residual, "quadratic")
        singular = report(
            rank < self.shape[-1],
            "`leave_one_out` needs a low-rank covariance that is not singular. "
            "Pass `Gaussian(g.mean, g.cov)` instead.",
        )
        variance = poison(1 / precision, singular | self._bad().reshape(singular.shape), 1)
        variance, pull = aligned(variance, pull / 2)
        return variance * pull, variance, jnp.zeros(pull.shape[:-1], bool)

    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Array:
        size, rank = self.factor.shape[-2:]
        noise = normal((*shape, size + rank))
        positive = self.diagonal > 0  # the square root has no derivative at zero
        deviation = jnp.where(positive, jnp.sqrt(jnp.where(positive, self.diagonal, 1)), 0)
        own = jnp.multiply(*aligned(deviation, noise[..., :size]))
        return poison(own + matvec(self.factor, noise[..., size:]), self._bad(), 1)
