"""Samples from the prior, as sums of sines and cosines."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcond.boundary import Module
from jaxcond.kernels.base import Kernel, Point, Points, fourier_features
from jaxcond.linalg.products import einsum
from jaxcond.linalg.rows import scan_rows
from jaxcond.linalg.tuning import Block

# Paths that share frequencies share their error too, and separate ones cost more cosines.
MAX_FREQUENCY_SETS = 16


class Waves(Module):
    """Functions in sets, each of which shares its frequencies."""

    frequencies: Float[Array, "sets waves d"]
    amplitudes: Float[Array, "2 sets waves paths"]
    count: int = eqx.field(static=True)

    def __call__(self, X: Points) -> Float[Array, "n count"]:
        def on_chunk(X: Points) -> Array:
            phase = einsum("nd,swd->snw", X, self.frequencies)
            waves = zip((jnp.cos(phase), jnp.sin(phase)), self.amplitudes, strict=True)
            values = jnp.add(*(einsum("snw,swp->nsp", *each) for each in waves))
            return jax.lax.collapse(values, 1)[:, : self.count]

        return scan_rows(on_chunk, (X,), Block(self.frequencies[..., 0].size, X.dtype, at_least=16))


def draw_prior(key: PRNGKeyArray, kernel: Kernel, count: int, waves: int, like: Point) -> Waves:
    """Draw `count` functions of points `like` this one, with `waves` for each term of a sum."""
    keys, sets = jax.random.split(key), min(count, MAX_FREQUENCY_SETS)
    frequencies, scales = fourier_features(keys[0], kernel, (sets, waves), like)
    scales = scales.reshape(1, sets, -1, 1)
    shape = 2, sets, frequencies.shape[1], -(-count // sets)
    return Waves(frequencies, jax.random.normal(keys[1], shape, like.dtype) * scales, count)
