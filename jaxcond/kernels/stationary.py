"""Kernels of the difference between two points. Below, r is its length in lengthscales."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcond.kernels.base import Kernel, Point, Points
from jaxcond.kernels.distance import squared_distances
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

    cusped: ClassVar[bool] = False  # whether the kernel has a corner at r = 0

    @abc.abstractmethod
    def profile(self, squared: Array) -> Array:
        """Return the correlation at r²."""

    def evaluate(self, x1: Point, x2: Point) -> Array:
        return self.table(x1[None], x2[None])[0, 0]

    def table(self, X1: Points, X2: Points) -> Array:
        weights = per_column(self.lengthscale, "lengthscale", X1.shape[1]) ** -2
        if jnp.size(self.variance) != 1:
            raise ValueError(f"`variance` must be one number, not {jnp.size(self.variance)}.")
        squared = squared_distances(X1, X2, weights, self.cusped)
        return jnp.reshape(self.variance, ()) * self.profile(squared)


class RBF(Radial):
    """variance · exp(−r²/2). A vector `lengthscale` gives one for each column."""

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-squared / 2)


class Matern12(Radial):
    """variance · exp(−r)."""

    cusped: ClassVar[bool] = True

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-_root(squared))


class Matern32(Radial):
    """variance · (1 + √3 r) exp(−√3 r)."""

    def profile(self, squared: Array) -> Array:
        return _matern32(3 * squared)


class Matern52(Radial):
    """variance · (1 + √5 r + 5r²/3) exp(−√5 r)."""

    def profile(self, squared: Array) -> Array:
        return _matern52(5 * squared)


class RationalQuadratic(Radial):
    """variance · (1 + r²/(2 alpha))^(−alpha)."""

    alpha: Any = positive(1.0)

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-self.alpha * jnp.log1p(squared * (0.5 / self.alpha)))


class Spherical(Radial):
    """variance · (1 − 3r/2 + r³/2) up to the range `lengthscale`, in at most three columns."""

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

    cusped: ClassVar[bool] = True

    def profile(self, squared: Array) -> Array:
        return jnp.exp(-_root(squared))

    def table(self, X1: Points, X2: Points) -> Array:
        rate = 2 * math.pi / per_column(self.period, "period", X1.shape[1])
        waves = (jnp.cos((X1[:, j, None] - X2[None, :, j]) * rate[j]) for j in range(len(rate)))
        return functools.reduce(jnp.multiply, waves, super().table(X1, X2))


class Periodic(Kernel):
    """variance · ∏ exp(−2 sin²(π (x − x′)/period)/lengthscale²), a product over columns."""

    lengthscale: Any = positive(1.0)
    variance: Any = positive(1.0, "variance")
    period: Any = positive(1.0, "input")

    def evaluate(self, x1: Point, x2: Point) -> Array:
        rate = math.pi / per_column(self.period, "period", len(x1))
        weights = -2 / per_column(self.lengthscale, "lengthscale", len(x1)) ** 2
        terms = (jnp.sin((x1[j] - x2[j]) * rate[j]) ** 2 * weights[j] for j in range(len(x1)))
        return self.variance * jnp.exp(functools.reduce(jnp.add, terms))
