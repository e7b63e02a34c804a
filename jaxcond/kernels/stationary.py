"""Kernels of the difference between two points. Below, r is its length in lengthscales."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxcond.kernels import tails
from jaxcond.kernels.base import Kernel, Point, Points, Shape, Spectrum
from jaxcond.kernels.distance import squared_distances
from jaxcond.kernels.markov import Markov
from jaxcond.linalg.lanes import total
from jaxcond.linalg.tolerances import power_of_two
from jaxcond.parameters import positive


def per_column(value: Any, name: str, columns: int) -> Array:
    """Return a parameter as one number for each column."""
    if jnp.shape(value) not in ((), (1,), (columns,)):
        raise ValueError(
            f"`{name}` has shape {jnp.shape(value)}, but the kernel sees {columns} input "
            "column(s). Give one number, or one for each column."
        )
    return jnp.broadcast_to(value, (columns,))


def _with_slope(value: Callable[..., Array], slope: Callable[..., Array]) -> Callable[..., Array]:
    """Give a function of r² its derivative in closed form, where that of √ is infinite."""
    function = jax.custom_jvp(value)
    function.defjvps(lambda change, _, squared: slope(squared) * change)
    return function


def _root(squared: Array) -> Array:
    """Return the square root, with a slope of zero at zero."""
    return jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))


def _matern12(squared: Array) -> Array:
    return jnp.exp(-_root(squared))


_matern32 = _with_slope(
    lambda s: (1 + _root(s)) * jnp.exp(-_root(s)), lambda s: -jnp.exp(-_root(s)) / 2
)
_matern52 = _with_slope(
    lambda s: (1 + _root(s) + s / 3) * jnp.exp(-_root(s)), lambda s: -_matern32(s) / 6
)


class Radial(Kernel):
    """`variance` times a function of r. A vector `lengthscale` gives one for each column."""

    lengthscale: Any = positive(1.0, "input")
    variance: Any = positive(1.0, "variance")

    stationary: ClassVar[bool] = True
    cusped: ClassVar[bool] = False  # whether the kernel has a corner at r = 0

    @abc.abstractmethod
    def profile(self, squared: Array) -> Array:
        """Return the correlation at r²."""

    def evaluate(self, x1: Point, x2: Point) -> Array:
        return self.table(x1[None], x2[None])[0, 0]

    def table(self, X1: Points, X2: Points) -> Array:
        lengths = per_column(self.lengthscale, "lengthscale", X1.shape[1])
        # The derivative holds 1 / length³, which float32 cannot for a length in nanoseconds.
        if X1.dtype == jnp.float32:
            unit = power_of_two(lengths)
            X1, X2, lengths = X1 / unit[None], X2 / unit[None], lengths / unit
        if jnp.size(self.variance) != 1:
            raise ValueError(f"`variance` must be one number, not {jnp.size(self.variance)}.")
        squared = squared_distances(X1, X2, lengths**-2, self.cusped)
        return jnp.reshape(self.variance, ()) * self.profile(squared)

    def _frequencies(
        self,
        key: PRNGKeyArray,
        shape: Shape,
        columns: int,
        weighted: bool,
        *others: tails.Factor,
        freedom: int = 0,
    ) -> tuple[Array, Array]:
        """Return a spectrum's term: a normal, or Student's t with `freedom`, times `others`."""
        keys, dtype = jax.random.split(key), jnp.result_type(self.lengthscale)
        if freedom:
            factors = [tails.student_factor(keys[0], (*shape, columns), dtype, freedom), *others]
        else:
            factors = [tails.normal_factor(keys[0], (*shape, columns), dtype), *others]
        variance, draws = self.variance, [factor.draws for factor in factors]
        if weighted:
            weights, draws = tails.stretched(keys[1], factors)
            variance = jnp.reshape(variance, ()) * weights
        lengths = per_column(self.lengthscale, "lengthscale", columns)
        return variance, functools.reduce(jnp.multiply, draws) / jnp.broadcast_to(
            lengths, (*shape, columns)
        )


class RBF(Radial):
    """variance · exp(−r²/2). A vector `lengthscale` gives one for each column."""

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-squared / 2)

    def spectrum(
        self, key: PRNGKeyArray, shape: Shape, columns: int, weighted: bool = False
    ) -> Spectrum:
        return [self._frequencies(key, shape, columns, weighted)]


class Matern(Radial):
    """A Matérn kernel of smoothness s − ½, whose state has size s."""

    # The s × s drift, in units of its decay rate, in a basis where the state's covariance is I.
    drift: ClassVar[list[list[float]]]

    def profile(self, squared: Array) -> Array:
        size = len(self.drift)
        return (_matern12, _matern32, _matern52)[size - 1]((2 * size - 1) * squared)

    def state_space(self, times: Array, gaps: Array) -> Markov:
        size = len(self.drift)
        scaled = gaps * (math.sqrt(2 * size - 1) / jnp.reshape(self.lengthscale, ()))
        # The drift plus the identity is nilpotent, so the exponential's series ends.
        nilpotent = np.array(self.drift) + np.eye(size)
        series = [np.linalg.matrix_power(nilpotent, k) / math.factorial(k) for k in range(size)]
        terms = [scaled**k * jnp.exp(-scaled) for k in range(size)]
        transition = [
            [total(w * term for w, term in zip(entry, terms, strict=True) if w) for entry in row]
            for row in np.stack(series, -1).tolist()
        ]
        zeros = [0] * (size - 1)
        return Markov(transition, [jnp.reshape(self.variance, ()), *zeros], [1, *zeros])

    def spectrum(
        self, key: PRNGKeyArray, shape: Shape, columns: int, weighted: bool = False
    ) -> Spectrum:
        return [self._frequencies(key, shape, columns, weighted, freedom=2 * len(self.drift) - 1)]


class Matern12(Matern):
    """variance · exp(−r)."""

    cusped: ClassVar[bool] = True
    drift: ClassVar = [[-1]]


class Matern32(Matern):
    """variance · (1 + √3 r) exp(−√3 r)."""

    drift: ClassVar = [[0, 1], [-1, -2]]


class Matern52(Matern):
    """variance · (1 + √5 r + 5r²/3) exp(−√5 r)."""

    drift: ClassVar = [[0, 3**-0.5, 0], [-(3**-0.5), 0, (8 / 3) ** 0.5], [0, -((8 / 3) ** 0.5), -3]]


class RationalQuadratic(Radial):
    """variance · (1 + r²/(2 alpha))^(−alpha)."""

    alpha: Any = positive(1.0, "shape")

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(squared * (0.5 / self.alpha)))

    def spectrum(
        self, key: PRNGKeyArray, shape: Shape, columns: int, weighted: bool = False
    ) -> Spectrum:
        # The kernel is a mixture of RBFs, whose squared rates have a gamma distribution.
        keys = jax.random.split(key)
        rates = tails.gamma_root_factor(keys[0], shape, jnp.reshape(self.alpha, ()))
        return [self._frequencies(keys[1], shape, columns, weighted, rates)]


class Spherical(Radial):
    """variance · (1 − 3r/2 + r³/2) up to the range `lengthscale`, in at most three columns."""

    stationary: ClassVar[bool] = True
    cusped: ClassVar[bool] = True

    def profile(self, squared: Array) -> Array:
        return jnp.where(squared < 1, 1 - _root(squared) * (3 - squared) / 2, 0)

    def table(self, X1: Points, X2: Points) -> Array:
        if X1.shape[1] > 3:
            raise ValueError(
                f"`Spherical` is not a covariance in {X1.shape[1]} columns. Pick at most three "
                "with `dims=`, or use `Matern12`."
            )
        return super().table(X1, X2)


class DampedCosine(Radial):
    """variance · exp(−r) · ∏ cos(2π (x − x′)/period), for quasi-periodic series."""

    period: Any = positive(1.0, "input")

    stationary: ClassVar[bool] = True
    cusped: ClassVar[bool] = True

    def profile(self, squared: Array) -> Array:
        return _matern12(squared)

    def table(self, X1: Points, X2: Points) -> Array:
        rate = 2 * math.pi / per_column(self.period, "period", X1.shape[1])
        waves = (jnp.cos((X1[:, j, None] - X2[None, :, j]) * rate[j]) for j in range(len(rate)))
        return functools.reduce(jnp.multiply, waves, super().table(X1, X2))

    def state_space(self, times: Array, gaps: Array) -> Markov:
        decay = jnp.exp(gaps * (-1 / jnp.reshape(self.lengthscale, ())))
        angle = gaps * (2 * math.pi / jnp.reshape(self.period, ()))
        cos, sin = decay * jnp.cos(angle), decay * jnp.sin(angle)
        return Markov([[cos, -sin], [sin, cos]], [jnp.reshape(self.variance, ()), 0], [1, 0])

    def spectrum(
        self, key: PRNGKeyArray, shape: Shape, columns: int, weighted: bool = False
    ) -> Spectrum:
        keys, rate = jax.random.split(key), 2 * math.pi / per_column(self.period, "period", columns)
        signs = jax.random.rademacher(keys[0], (*shape, columns), rate.dtype)
        peaks = signs * jnp.broadcast_to(rate, signs.shape)
        variance, frequencies = self._frequencies(keys[1], shape, columns, weighted, freedom=1)
        return [(variance, peaks + frequencies)]


class Periodic(Kernel):
    """variance · ∏ exp(−2 sin²(π (x − x′)/period)/lengthscale²), a product over columns."""

    lengthscale: Any = positive(1.0, "shape")
    variance: Any = positive(1.0, "variance")
    period: Any = positive(1.0, "input")

    stationary: ClassVar[bool] = True

    def evaluate(self, x1: Point, x2: Point) -> Array:
        rate = math.pi / per_column(self.period, "period", len(x1))
        weights = -2 / per_column(self.lengthscale, "lengthscale", len(x1)) ** 2
        terms = (jnp.sin((x1[j] - x2[j]) * rate[j]) ** 2 * weights[j] for j in range(len(x1)))
        return self.variance * jnp.exp(functools.reduce(jnp.add, terms))
