"""What a kernel is, and how kernels combine."""

import abc
import functools
import operator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcond.errors import checked, poison
from jaxcond.inputs import as_points, promote
from jaxcond.parameters import parameters, positive, report_parameters
from jaxcond.precision import in_precision

Point = Float[Array, " d"]
Points = Float[Array, "n d"]


def _as_dims(dims: Any) -> tuple[int, ...] | None:
    if dims is not None and np.asarray(dims).dtype.kind not in "iu":
        raise TypeError(f"`dims` must be the number of a column, or several, but is {dims!r}.")
    return None if dims is None else tuple(np.ravel(dims).tolist())


class Kernel(eqx.Module):
    """A covariance function. A subclass declares its fields and defines `evaluate`.

    Args:
        dims: The input column, or columns, that the kernel sees. By default it sees all.
    """

    dims: tuple[int, ...] | None = eqx.field(
        default=None, kw_only=True, static=True, converter=_as_dims
    )

    @abc.abstractmethod
    def evaluate(self, x1: Point, x2: Point) -> Float[Array, ""]:
        """Return the covariance of two points, each a vector of the columns in `dims`."""

    def __call__(self, X1: Any, X2: Any = None) -> Float[Array, "n m"]:
        """Return the matrix of covariances between the rows of `X1` and those of `X2`."""
        points = as_points(X1, "X1")
        others = points if X2 is None else as_points(X2, "X2", points.shape[1])
        return in_precision(_matrix, self, points, others, like=(points, others))

    def __add__(self, other: Any) -> "Kernel":
        return Sum(_operands(Sum, self, other))

    def __mul__(self, other: Any) -> "Kernel":
        return Product(_operands(Product, self, other))

    def __radd__(self, other: Any) -> "Kernel":
        return self if type(other) is int and other == 0 else self + other  # `sum` starts from 0

    __rmul__ = __mul__

    def columns(self, X: Any) -> Any:
        """Return the columns that this kernel sees."""
        if self.dims is None:
            return X
        count = X.shape[-1]
        if not all(-count <= dim < count for dim in self.dims):
            raise ValueError(f"`dims={list(self.dims)}` is out of range for {count} input columns.")
        library = np if isinstance(X, np.ndarray) else jnp
        return library.stack([X[..., dim] for dim in self.dims], -1)

    def pair(self, x1: Point, x2: Point) -> Array:
        return jnp.reshape(self.evaluate(self.columns(x1), self.columns(x2)), ())

    def matrix(self, X1: Points, X2: Points) -> Float[Array, "n m"]:
        # A subclass that redefines `evaluate` alone must not inherit a shortcut past it.
        author = next(kind for kind in type(self).__mro__ if "evaluate" in vars(kind))
        table = type(self).table if "table" in vars(author) else Kernel.table
        return table(self, self.columns(X1), self.columns(X2))

    def table(self, X1: Points, X2: Points) -> Float[Array, "n m"]:
        """Return `evaluate` for all pairs of rows."""
        table = jax.vmap(jax.vmap(self.evaluate, (None, 0)), (0, None))(X1, X2)
        return table.reshape(len(X1), len(X2))

    def diagonal(self, X: Points) -> Float[Array, " n"]:
        return jax.vmap(self.pair)(X, X)

    def report_domain(self, X: Points) -> Bool[Array, ""]:
        """Report points at which the kernel is not defined, given the columns that it sees."""
        return jnp.array(False)


class Constant(Kernel):
    """`variance`, everywhere."""

    variance: Any = positive(1.0, "variance")

    def evaluate(self, x1: Point, x2: Point) -> Array:
        return jnp.asarray(self.variance, x1.dtype)


class Combination(Kernel):
    parts: tuple[Kernel, ...]

    combine: ClassVar[Any]

    def evaluate(self, x1: Point, x2: Point) -> Array:
        return functools.reduce(self.combine, (part.pair(x1, x2) for part in self.parts))

    def table(self, X1: Points, X2: Points) -> Array:
        return functools.reduce(self.combine, (part.matrix(X1, X2) for part in self.parts))

    def report_domain(self, X: Points) -> Array:
        flags = (part.report_domain(part.columns(X)) for part in self.parts)
        return functools.reduce(jnp.logical_or, flags)


class Sum(Combination):
    """The result of `k1 + k2 + ...`, which keeps its terms in `parts`."""

    combine = staticmethod(operator.add)


class Product(Combination):
    """The result of `k1 * k2 * ...`, which keeps its factors in `parts`."""

    combine = staticmethod(operator.mul)


def inverse_lengths(kernel: Kernel, columns: int) -> Float[Array, " columns"]:
    """Return one over the shortest distance that matters in each column, or zero if none does."""
    picks = kernel.columns(np.eye(columns, dtype=bool))
    if isinstance(kernel, Combination):
        rates = [inverse_lengths(part, picks.shape[1]) for part in kernel.parts]
    else:
        rates = [1 / jnp.asarray(p.value) for p in parameters(kernel) if p.units == "input"]
    rate = functools.reduce(jnp.maximum, rates, jnp.zeros(picks.shape[1]))
    return jnp.max(jnp.where(picks, rate[None], 0), 1)


def _operands(kind: type[Combination], *kernels: Any) -> tuple[Kernel, ...]:
    parts: list[Kernel] = []
    for kernel in kernels:
        if isinstance(kernel, kind) and kernel.dims is None:
            parts += kernel.parts
        else:
            parts.append(kernel if isinstance(kernel, Kernel) else Constant(kernel))
    return tuple(parts)


@checked
def _matrix(kernel: Kernel, X1: Points, X2: Points) -> Array:
    kernel, X1, X2 = promote(kernel, X1, X2)
    bad = report_parameters(kernel) | kernel.report_domain(kernel.columns(jnp.vstack([X1, X2])))
    return poison(kernel.matrix(X1, X2), bad)
