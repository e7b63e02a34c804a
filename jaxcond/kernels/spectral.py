"""Random Fourier features of the kernels whose spectrum is known."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcond.kernels.base import Kernel, Sum
from jaxcond.kernels.stationary import RBF, Matern12, Matern32, Matern52, per_column
from jaxcond.linalg.products import matmul

# A Matérn kernel's spectrum is Student's t, with this many degrees of freedom.
_FREEDOM = {Matern12: 1, Matern32: 3, Matern52: 5, RBF: math.inf}


def fourier_features(
    key: PRNGKeyArray, kernel: Kernel, shape: tuple[int, int], like: Float[Array, " d"]
) -> tuple[Float[Array, "paths waves d"], Float[Array, " waves"]]:
    """Return frequencies and amplitudes for `shape` = (paths, waves for each term of a sum)."""
    picks = kernel.columns(np.eye(len(like), dtype=like.dtype))
    point = kernel.columns(like)
    if isinstance(kernel, Sum):
        keys = jax.random.split(key, len(kernel.parts))
        terms = [
            fourier_features(k, part, shape, point)
            for k, part in zip(keys, kernel.parts, strict=True)
        ]
        frequencies, amplitudes = zip(*terms, strict=True)
        return matmul(jnp.concatenate(frequencies, 1), picks.T), jnp.concatenate(amplitudes)
    return _radial(key, kernel, shape, point, picks)


def _radial(
    key: PRNGKeyArray, kernel: Any, shape: tuple[int, int], point: Array, picks: Any
) -> tuple[Array, Array]:
    if type(kernel) not in _FREEDOM:
        raise ValueError(
            "`sample_paths` needs RBF or Matérn kernels or their sums, not "
            f"`{type(kernel).__name__}`. "
            "For any kernel, `sample(key, predict(post, X_new))` is exact at fixed points."
        )
    freedom = _FREEDOM[type(kernel)]
    direction_key, scale_key = jax.random.split(key)
    frequencies = jax.random.normal(direction_key, (*shape, len(point)), point.dtype)
    if freedom < math.inf:
        normals = jax.random.normal(scale_key, (*shape, int(freedom)), point.dtype)
        frequencies *= jax.lax.rsqrt(jnp.mean(normals**2, -1, keepdims=True))
    frequencies /= per_column(kernel.lengthscale, "lengthscale", len(point))[None, None]
    amplitudes = jnp.full(shape[1], jnp.sqrt(kernel.variance / shape[1]), point.dtype)
    return matmul(frequencies, picks.T), amplitudes
