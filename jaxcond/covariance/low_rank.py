"""A covariance held as a few factors plus a diagonal."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcond.boundary import OK, Checked, Status, check
from jaxcond.boundary.inputs import as_owned
from jaxcond.boundary.labels import matched, names_in, row_labels
from jaxcond.boundary.tables import Names
from jaxcond.covariance.dense import Covariance, Evidence, Normal, Split
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import diagonal_matrix, einsum, matmul, matvec, symmetrize
from jaxcond.linalg.woodbury import Woodbury, woodbury


class LowRank(Covariance):
    """The covariance F Fᵀ + diag(d), for a `factor` (..., D, r) and a `diagonal` (..., D).

    Conditioning, imputation, marginals, densities and samples cost O(D r²) and never form a
    D × D array. The diagonal may be a single number, and may hold zeros.
    """

    factor: Float[Array, "*#batch d r"]
    diagonal: Float[Array, "*#batch d"]
    names: Names | None = eqx.field(static=True, repr=False, default=None)  # for `Gaussian` to take

    def __init__(self, factor: Any, diagonal: Any) -> None:
        diagonal, labels = matched(diagonal, "diagonal", row_labels(factor))
        factor, self.names = as_owned(factor, "factor"), names_in(labels)
        diagonal = as_owned(diagonal, "diagonal", factor.dtype)
        if diagonal.ndim == 0 and factor.ndim >= 2:
            library = jnp if isinstance(diagonal, jax.Array) else np
            diagonal = library.full(factor.shape[-2], diagonal, factor.dtype)
        if factor.ndim < 2 or diagonal.shape[-1] != factor.shape[-2]:
            raise ValueError(
                "`LowRank` needs a factor of shape (..., D, r) and a diagonal of shape (..., D), "
                f"but got {factor.shape} and {diagonal.shape}."
            )
        extra = factor.ndim - 1 - diagonal.ndim
        self.factor = factor[(None,) * -extra] if extra < 0 else factor
        self.diagonal = diagonal[(None,) * extra] if extra > 0 else diagonal

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.factor.shape[:-1], self.diagonal.shape)

    def check(self) -> Status:
        infinite = ~jnp.isfinite(jnp.sum(self.factor, (-2, -1)) + jnp.sum(self.diagonal, -1))
        return check(infinite, "The low-rank covariance holds NaN or infinity.", True) + check(
            jnp.any(self.diagonal < 0, -1),
            "The low-rank covariance has a negative diagonal entry, but these are variances.",
            whole=True,
        )

    def _solve(self, residual: Array, centre: Array, mask: Array | None = None) -> Woodbury:
        mask = jnp.ones(self.shape[-1], bool) if mask is None else mask
        return woodbury(self.factor, self.diagonal, mask, residual, centre)

    def _root_given(self, mask: Array) -> Array:
        zeros = jnp.zeros(self.shape[-1], self.dtype)
        return self._solve(zeros, zeros, mask).root

    def _part(self, indices: Indices) -> "LowRank":
        return LowRank(indices.take(self.factor, -2), indices.take(self.diagonal))

    def as_matrix(self) -> Array:
        return symmetrize(matmul(self.factor, self.factor.mT)) + diagonal_matrix(self.diagonal)

    def variance(self) -> Checked[Array]:
        return jnp.sum(self.factor**2, -1) + self.diagonal, OK

    def marginal(self, indices: Indices) -> Checked[Covariance]:
        return self._part(indices), OK

    def evidence(self, residual: Array, centre: Array) -> Checked[Evidence]:
        return Evidence(*self._solve(residual, centre)[:4]), OK

    def masked_evidence(self, mask: Array, values: Array, centre: Array) -> Checked[Evidence]:
        residual = jnp.where(mask, values, centre) - centre
        return Evidence(*self._solve(residual, centre, mask)[:4]), OK

    def split(
        self, observed: Indices, rest: Indices, residual: Array, centre: Array, full: bool = False
    ) -> Checked[Split]:
        if full:
            return super().split(observed, rest, residual, centre, full)
        solved, other = self._part(observed)._solve(residual, centre), self._part(rest)
        schur = LowRank(matmul(other.factor, solved.root), other.diagonal)
        return Split(matvec(other.factor, solved.mean), schur, solved.contradictory), OK

    def complete(self, mask: Array, values: Array, centre: Array) -> Checked[tuple[Array, Array]]:
        solved = self._solve(jnp.where(mask, values, centre) - centre, centre, mask)
        filled = centre + matvec(self.factor, solved.mean)
        return (jnp.where(mask, values, filled), solved.contradictory), OK

    def given(self, mask: Array) -> Checked[Covariance]:
        factor = jnp.where(mask[..., None], 0, matmul(self.factor, self._root_given(mask)))
        return LowRank(factor, jnp.where(mask, 0, self.diagonal)), OK

    def variance_given(self, mask: Array) -> Checked[Array]:
        root = self._root_given(mask)
        shared = einsum("...di,...dj,...ij->...d", self.factor, self.factor, matmul(root, root.mT))
        return jnp.where(mask, 0, jnp.maximum(shared, 0) + self.diagonal), OK

    def leave_one_out(self, residual: Array, centre: Array) -> Checked[tuple[Array, Array, Array]]:
        # The precision's diagonal and Σ⁻¹ residual are derivatives of the density's two parts.
        def total(diagonal: Array, residual: Array, part: str) -> tuple[Array, Array]:
            solved = LowRank(self.factor, diagonal)._solve(residual, centre)
            return getattr(solved, part).sum(), solved.rank

        diagonal = jnp.broadcast_to(self.diagonal, self.shape)
        residual = jnp.broadcast_to(residual, jnp.broadcast_shapes(residual.shape, self.shape))
        precision, rank = jax.grad(total, has_aux=True)(diagonal, residual, "log_determinant")
        pull, _ = jax.grad(total, 1, has_aux=True)(diagonal, residual, "quadratic")
        return (pull / (2 * precision), 1 / precision, jnp.zeros(pull.shape[:-1], bool)), check(
            rank < self.shape[-1],
            "`leave_one_out` needs a low-rank covariance that is not singular. "
            "Pass `Gaussian(g.mean, g.cov)` instead.",
        )

    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Checked[Array]:
        size, rank = self.factor.shape[-2:]
        noise = normal((*shape, size + rank))
        positive = self.diagonal > 0  # the square root has no derivative at zero
        deviation = jnp.where(positive, jnp.sqrt(jnp.where(positive, self.diagonal, 1)), 0)
        return deviation * noise[..., :size] + matvec(self.factor, noise[..., size:]), OK

    def carried(self) -> Checked[Covariance]:
        return self, OK

    def times(self, matrix: Array) -> Array:
        own = matrix * self.diagonal[..., None, :]
        return own + matmul(matmul(matrix, self.factor), self.factor.mT)
