"""The covariance of imputed rows, which is built only if it is read."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxcond.covariance.base import Covariance, Normal, Structure
from jaxcond.errors import checked
from jaxcond.precision import in_precision


class Imputed(Covariance):
    """The covariance `prior`, given the coordinates in each row's mask."""

    prior: Structure
    observed: Bool[Array, "*batch d"]

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.prior.shape, self.observed.shape)

    def as_matrix(self) -> Array:
        return self.prior.given(self.observed).as_matrix()

    def variance(self) -> Array:
        return self.prior.variance_given(self.observed)

    def settled(self) -> Structure:
        return in_precision(_settle, self, like=self)

    def sampler(self) -> "Imputed":
        return self

    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Array:
        # Matheron's rule: what the observed part of a prior draw does not explain.
        draws = self.prior.draw(normal, shape)
        centre = jnp.zeros(draws.shape[-1], draws.dtype)
        return draws - self.prior.complete(self.observed, draws, centre)[0]


@checked
def _settle(covariance: Imputed) -> Structure:
    return covariance.prior.given(covariance.observed)
