"""A `Gaussian` as a NumPyro distribution."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxcond.extras import needs_extra
from jaxcond.gaussian.density import entropy, log_density, sample
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.inputs import as_mask

with needs_extra("numpyro"):
    from numpyro.distributions import Distribution, constraints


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
        self.observed: Any = None if observed is None else as_mask(observed, "observed")
        shape = np.broadcast_shapes(gaussian.mean.shape, getattr(self.observed, "shape", ()))
        self.gaussian = gaussian
        super().__init__(shape[:-1], shape[-1:], validate_args=validate_args)

    @property
    def support(self) -> Any:
        return constraints.real_vector if self.observed is None else _VectorWithGaps()

    @property
    def has_rsample(self) -> bool:
        return True

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        return sample(key, Gaussian(self.mean, self.gaussian.structure), sample_shape)

    def log_prob(self, value: Any) -> Array:
        return log_density(self.gaussian, value, self.observed)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.gaussian.mean, self.shape())

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to(self.gaussian.variance, self.shape())

    def entropy(self) -> Array:
        return jnp.broadcast_to(entropy(self.gaussian), self.batch_shape)
