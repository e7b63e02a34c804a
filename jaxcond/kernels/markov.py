"""Kernels of one column as linear stochastic differential equations."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcond.kernels.base import Constant, Kernel, Product, Sum
from jaxcond.kernels.nonstationary import Brownian
from jaxcond.kernels.stationary import DampedCosine, Matern12, Matern32, Matern52

# Each drift, in units of its decay rate, is in a basis whose stationary covariance is the identity.
_A, _B = math.sqrt(1 / 3), math.sqrt(8 / 3)
_DRIFTS: dict[type, Any] = {
    Matern12: [[-1]],
    Matern32: [[0, 1], [-1, -2]],
    Matern52: [[0, _A, 0], [-_A, 0, _B], [0, -_B, -3]],
}
_SIZES = {kind: len(drift) for kind, drift in _DRIFTS.items()}
_SIZES |= {Constant: 1, Brownian: 1, DampedCosine: 2}


class Markov(NamedTuple):
    """A state z with f = readout · z, at a batch of times. The batch axis is last."""

    transition: Float[Array, "s s batch"]  # from the time before
    covariance: Float[Array, "s batch"]  # of z with f, under the prior
    readout: Float[np.ndarray, " s"]


def state_size(kernel: Kernel, in_product: bool = False) -> float:
    """Return the size of the kernel's state, which is infinite if it has no such form."""
    if isinstance(kernel, Sum):
        return sum(state_size(part, in_product) for part in kernel.parts)
    if isinstance(kernel, Product):
        varying = sum(not isinstance(part, Constant) for part in kernel.parts)
        return math.prod(state_size(part, in_product or varying > 1) for part in kernel.parts)
    return math.inf if in_product and type(kernel) is Brownian else _SIZES.get(type(kernel), math.inf)


def markov(kernel: Any, times: Float[Array, " batch"], gaps: Float[Array, " batch"]) -> Markov:
    """Return the kernel's state-space form at `times`, each of which follows a gap."""
    if isinstance(kernel, Sum | Product):
        forms = (markov(part, times, gaps) for part in kernel.parts)
        return functools.reduce(_add if isinstance(kernel, Sum) else _multiply, forms)
    variance = jnp.reshape(kernel.variance, ()) * jnp.ones_like(times)
    if isinstance(kernel, Brownian):
        variance *= times - kernel.origin
    transition = _transition(kernel, gaps)
    readout = np.eye(len(transition), dtype=times.dtype)[0]
    return Markov(transition, readout[:, None] * variance[None], readout)


def _transition(kernel: Any, gaps: Array) -> Array:
    def times(matrix: Any, factor: Array) -> Array:
        return np.asarray(matrix, gaps.dtype)[:, :, None] * factor[None, None]

    if isinstance(kernel, Constant | Brownian):
        return times([[1]], jnp.ones_like(gaps))
    rate = 1 / jnp.reshape(kernel.lengthscale, ())
    if isinstance(kernel, DampedCosine):
        decay, angle = jnp.exp(-rate * gaps), gaps * (2 * math.pi / jnp.reshape(kernel.period, ()))
        return times(np.eye(2), decay * jnp.cos(angle)) + times([[0, -1], [1, 0]], decay * jnp.sin(angle))
    size = _SIZES[type(kernel)]
    scaled = gaps * (math.sqrt(2 * size - 1) * rate)
    # The drift plus the identity is nilpotent, so the exponential's series ends.
    nilpotent = np.array(_DRIFTS[type(kernel)]) + np.eye(size)
    terms = (
        times(np.linalg.matrix_power(nilpotent, k) / math.factorial(k), scaled**k * jnp.exp(-scaled))
        for k in range(size)
    )
    return functools.reduce(jnp.add, terms)


def _add(a: Markov, b: Markov) -> Markov:
    first = jnp.pad(a.transition, [(0, len(b.readout))] * 2 + [(0, 0)])
    second = jnp.pad(b.transition, [(len(a.readout), 0)] * 2 + [(0, 0)])
    covariance = jnp.concatenate([a.covariance, b.covariance])
    return Markov(first + second, covariance, np.concatenate([a.readout, b.readout]))


def _multiply(a: Markov, b: Markov) -> Markov:
    readout = np.kron(a.readout, b.readout)
    size = len(readout)
    transition = a.transition[:, None, :, None] * b.transition[None, :, None, :]
    covariance = a.covariance[:, None] * b.covariance[None, :]
    return Markov(transition.reshape(size, size, -1), covariance.reshape(size, -1), readout)
