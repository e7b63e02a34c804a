"""What every Cholesky factorisation offers. `Lanes`, `Lapack` and `Pivoted` implement it."""

import abc

import jax.numpy as jnp
from jaxtyping import Array


class Factorization[Whitened](abc.ABC):
    """The factor L of a batch of symmetric matrices A = L Lᵀ.

    A right-hand side is a matrix whose rows are the vectors to solve for.
    """

    axis: int  # of a matrix's rows. Its columns follow, and the batch comes before or after.
    variance: Array  # what each pivot is a share of: the diagonal of A, by default

    @abc.abstractmethod
    def whiten(self, side: Array) -> Whitened:
        """Apply L⁻¹."""

    @abc.abstractmethod
    def finish(self, whitened: Whitened) -> Array:
        """Apply L⁻ᵀ, which turns a whitened side into the solution."""

    @abc.abstractmethod
    def gram(self, left: Whitened, right: Whitened) -> Array:
        """Return the inner products of two sets of vectors."""

    @abc.abstractmethod
    def squared_norms(self, whitened: Whitened) -> Array: ...

    @abc.abstractmethod
    def root(self) -> Array:
        """Return L."""

    @abc.abstractmethod
    def inverse_root(self) -> Array:
        """Return L⁻ᵀ."""

    @abc.abstractmethod
    def identity(self) -> Array:
        """Return the identity matrix as a right-hand side."""

    @abc.abstractmethod
    def pivots(self) -> Array:
        """Return the diagonal of L."""

    def solve(self, side: Array) -> Array:
        return self.finish(self.whiten(side))

    def inverse(self) -> Array:
        whitened = self.whiten(self.identity())
        return self.gram(whitened, whitened)

    def log_determinant(self) -> Array:
        return 2 * jnp.sum(jnp.log(self.pivots()), -1)

    def shares(self) -> Array:
        """Return the share of each variance that the earlier coordinates leave; NaN on failure."""
        return self.pivots() ** 2 / self.variance
