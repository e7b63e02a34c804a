"""Samples."""

import math
import operator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcond.boundary import Checked, is_eager, public
from jaxcond.boundary.padding import is_spread
from jaxcond.boundary.resources import check_fits
from jaxcond.gaussian.distribution import Gaussian, read_gaussian

# From this many numbers on, it is worth asking whether the samples fit before numbering them.
MANY = 2**24


def _numbered(key: PRNGKeyArray, gaussian: Gaussian, shape: Any) -> tuple[tuple[Any, ...], None]:
    """In an eager call, number the samples in an array, so that their count can be padded."""
    gaussian = read_gaussian(gaussian, "gaussian", None, to_draw=True)
    shape = tuple(map(operator.index, np.ravel(shape))) + gaussian.batch_shape
    if shape and is_eager(key, gaussian) and not is_spread(gaussian.mean):
        if (count := math.prod(shape) * gaussian.mean.shape[-1]) > MANY:
            check_fits(count * gaussian.mean.dtype.itemsize)
        shape = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    return (key, gaussian, shape), None


# Numbers are drawn in the caller's default dtype, so a key gives the same ones outside a trace.
Key = Annotated[tuple[PRNGKeyArray, np.dtype], lambda key, *_: (key, jnp.result_type(float))]


@public(core_ndim=1, match=_numbered)
def sample(
    key: Key, gaussian: Gaussian, shape: Annotated[Any, None, 0] = ()
) -> Checked[Float[Array, "*shape d"]]:
    """Return samples of shape `shape + batch + (D,)`.

    With a fixed key they are continuous in the covariance, singular or not, and differentiable in
    it and in the mean.
    """
    mean, (seed, widest) = gaussian.mean, key
    numbers = None if isinstance(shape, tuple) else shape

    def normal(shape: tuple[int, ...]) -> Array:
        draws = jax.random.normal(seed, shape, min(widest, mean.dtype)).astype(mean.dtype)
        # A key's first numbers do not depend on how many follow, so padding changes no sample.
        return draws if numbers is None else jax.lax.collapse(draws, 0, -1)[numbers]

    draws, status = gaussian.structure.draw(normal, shape if numbers is None else numbers.shape)
    return mean + draws, status
