"""A `Gaussian` as a NumPyro distribution."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxcond.boundary.inputs import as_mask, read
from jaxcond.boundary.labels import labels_of, matched, order_of
from jaxcond.boundary.tables import names_of
from jaxcond.extras import needs_extra
from jaxcond.gaussian.density import entropy, log_density
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.gaussian.sampling import sample

with needs_extra("numpyro"):
    from numpyro.distributions import Distribution, constraints
    from numpyro.distributions.batch_util import promote_batch_shape


class _VectorWithGaps(constraints.Constraint):
    """`log_density` checks the entries that count, and the others may be NaN."""

    event_dim = 1

    def __call__(self, x: Any) -> Any:
        return np.ones(np.shape(x)[:-1], bool)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> Any:
        return (), ((), {})


class GaussianDistribution(Distribution):
    """The distribution of a `Gaussian`, with any form of covariance.

    Args:
        gaussian: The distribution.
        observed: A boolean mask (..., D) for a site with data. The density is then the marginal
            one of those entries, and the others may be NaN. Samples fill every entry.
    """

    pytree_data_fields = ("gaussian", "observed")

    def __init__(
        self, gaussian: Gaussian, observed: Any = None, *, validate_args: Any = None
    ) -> None:
        if observed is not None:
            order = order_of(names_of(observed), gaussian.names, "observed")
            observed = as_mask(read(observed, "observed", order).values, "observed")
        shape = np.broadcast_shapes(gaussian.mean.shape, np.shape(observed))
        # With equally many batch axes, the mean and the mask stay in step when they are stacked.
        mean = gaussian.mean[(None,) * (len(shape) - gaussian.mean.ndim)]
        mask = None if observed is None else observed[(None,) * (len(shape) - observed.ndim)]
        self.gaussian, self.observed = gaussian.with_parts(mean, gaussian.aligned()), mask
        super().__init__(shape[:-1], shape[-1:], validate_args=validate_args)

    @property
    def support(self) -> Any:
        return constraints.real_vector if self.observed is None else _VectorWithGaps()

    @property
    def has_rsample(self) -> bool:
        return True

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        return sample(key, Gaussian(self.mean, self.gaussian.aligned()), sample_shape)

    def log_prob(self, value: Any) -> Array:
        value, _ = matched(value, "value", labels_of(self.gaussian))  # the mask is in that order
        return log_density(self.gaussian, value, self.observed)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.gaussian.mean, self.shape())

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(self.gaussian.variance, self.shape())

    def entropy(self) -> Array:
        return jnp.broadcast_to(entropy(self.gaussian), self.batch_shape)


@promote_batch_shape.register
def _with_stacked_axes(stacked: GaussianDistribution) -> GaussianDistribution:
    """NumPyro's `scan` stacks the arrays, and then asks for the batch shape that they have."""
    return GaussianDistribution(stacked.gaussian, stacked.observed)
