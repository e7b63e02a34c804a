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
from jaxcond.linalg.entries import Entries, stacked
from jaxcond.linalg.lanes import total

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
    """A state z with f = readout · z, at a batch of times. Each entry is a vector over them."""

    transition: Entries  # (s, s), from the time before
    covariance: Entries  # (s,), of z with f under the prior
    readout: Float[np.ndarray, " s"]

    def as_arrays(self, times: Array) -> Any:
        return stacked(self.transition, times), stacked(self.covariance, times), self.readout


def state_size(kernel: Kernel, in_product: bool = False) -> float:
    """Return the size of the kernel's state, which is infinite if it has no such form."""
    if isinstance(kernel, Sum):
        return sum(state_size(part, in_product) for part in kernel.parts)
    if isinstance(kernel, Product):
        varying = sum(not isinstance(part, Constant) for part in kernel.parts)
        return math.prod(state_size(part, in_product or varying > 1) for part in kernel.parts)
    if in_product and type(kernel) is Brownian:
        return math.inf
    return _SIZES.get(type(kernel), math.inf)


def markov(kernel: Any, times: Float[Array, " batch"], gaps: Float[Array, " batch"]) -> Markov:
    """Return the kernel's state-space form at `times`, each of which follows a gap."""
    if isinstance(kernel, Sum | Product):
        forms = (markov(part, times, gaps) for part in kernel.parts)
        return functools.reduce(_add if isinstance(kernel, Sum) else _multiply, forms)
    variance = jnp.reshape(kernel.variance, ()) * jnp.ones_like(times)
    if isinstance(kernel, Brownian):
        variance *= times - kernel.origin
    transition = _transition(kernel, gaps)
    zeros = [0] * (len(transition) - 1)
    return Markov(
        transition, Entries.of([variance, *zeros], (len(transition),)), np.array([1, *zeros])
    )


def _transition(kernel: Any, gaps: Array) -> Any:
    if isinstance(kernel, Constant | Brownian):
        return Entries.of([1], (1, 1))
    rate = 1 / jnp.reshape(kernel.lengthscale, ())
    if isinstance(kernel, DampedCosine):
        decay, angle = jnp.exp(-rate * gaps), gaps * (2 * math.pi / jnp.reshape(kernel.period, ()))
        cosine, sine = decay * jnp.cos(angle), decay * jnp.sin(angle)
        return Entries.of([cosine, -sine, sine, cosine], (2, 2))
    size = _SIZES[type(kernel)]
    scaled = gaps * (math.sqrt(2 * size - 1) * rate)
    # The drift plus the identity is nilpotent, so the exponential's series ends.
    nilpotent = np.array(_DRIFTS[type(kernel)]) + np.eye(size)
    series = np.array(
        [np.linalg.matrix_power(nilpotent, k) / math.factorial(k) for k in range(size)]
    )
    terms = [scaled**k * jnp.exp(-scaled) for k in range(size)]
    entries = (
        total(float(weight) * term for weight, term in zip(weights, terms, strict=True) if weight)
        for weights in series.reshape(size, -1).T
    )
    return Entries.of(entries, (size, size))


def _add(a: Markov, b: Markov) -> Any:
    corner = np.zeros((len(a.readout), len(b.readout)), object)
    transition = np.block([[a.transition, corner], [corner.T, b.transition]])
    covariance = np.concatenate([a.covariance, b.covariance])
    return Markov(
        transition.view(Entries), covariance.view(Entries), np.append(a.readout, b.readout)
    )


def _multiply(a: Markov, b: Markov) -> Markov:
    parts: Any = map(np.kron, a, b)
    return Markov(*parts)
