"""The covariance of imputed rows, which is built only if it is read."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxcond.boundary import Checked, Status, public
from jaxcond.covariance.dense import Covariance, Normal


class Imputed(Covariance):
    """The covariance `prior`, given the coordinates in each row's mask."""

    prior: Covariance
    observed: Bool[Array, "*batch d"]

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.prior.shape, self.observed.shape)

    def with_members(self, change: Callable[[Array, int], Array]) -> "Imputed":
        return Imputed(self.prior.with_members(change), change(self.observed, 1))

    def check(self) -> Status:
        return self.prior.check()

    def as_matrix(self) -> Array:
        return self.dense()[0]

    def dense(self) -> Checked[Array]:
        given, status = self.prior.given(self.observed)
        return given.as_matrix(), status

    def variance(self) -> Checked[Array]:
        return self.prior.variance_given(self.observed)

    def settled(self, to_draw: bool = False) -> Covariance:
        return self if to_draw else self._built()

    @public()
    def _built(self) -> Checked[Covariance]:
        return self.prior.given(self.observed)

    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Checked[Array]:
        # Matheron's rule: what the observed part of a prior draw does not explain.
        draws, before = self.prior.draw(normal, shape)
        centre = jnp.zeros(draws.shape[-1], draws.dtype)
        (explained, _), status = self.prior.complete(self.observed, draws, centre)
        return draws - explained, before + status
