"""Kernels that depend on where two points are, and not only on their difference."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcond.boundary import Status, check
from jaxcond.boundary.inputs import as_owned, as_parameter
from jaxcond.kernels.base import Kernel, Point, Points, readers
from jaxcond.kernels.markov import Markov
from jaxcond.kernels.stationary import per_column
from jaxcond.linalg.products import einsum, matmul
from jaxcond.parameters import positive


def _as_origin(origin: Any) -> Any:
    return None if origin is None else as_parameter(origin, "origin")


class Linear(Kernel):
    """variance · (x − origin)ᵀ(x′ − origin). Either may be a vector, with one for each column.

    An `origin` of None is zero, but `fit` moves it to data that lie far away. A given one stays.
    """

    variance: Any = positive(1.0, "variance")
    origin: Any = eqx.field(default=None, converter=_as_origin, metadata={"units": "origin"})

    def evaluate(self, x1: Point, x2: Point) -> Array:
        if self.origin is not None:
            origin = per_column(self.origin, "origin", len(x1))
            x1, x2 = x1 - origin, x2 - origin
        return einsum("d,d->", x1 * per_column(self.variance, "variance", len(x1)), x2)


class Brownian(Kernel):
    """variance · (min(x, x′) − origin), in one column, from `origin` on. That is not fitted."""

    variance: Any = positive(1.0, "variance")
    origin: float = eqx.field(default=0.0, static=True, converter=float)

    def evaluate(self, x1: Point, x2: Point) -> Array:
        if len(x1) != 1:
            raise ValueError(f"`Brownian` takes one column, not {len(x1)}. Pick it with `dims=`.")
        return self.variance * (jnp.minimum(x1[0], x2[0]) - self.origin)

    def variation(self, X: Points) -> Array:
        variances = self.diagonal(X)
        return variances - variances.min()

    def check_domain(self, X: Points) -> Status:
        return check(
            jnp.any(self.origin > X),
            f"An input lies before the `Brownian` kernel's origin, {self.origin}. Lower `origin=`.",
        )

    def state_space(self, times: Array, gaps: Array) -> Markov:
        return Markov([[1]], [jnp.reshape(self.variance, ()) * (times - self.origin)], [1])

    def inverse_lengths(self, X: Points) -> Array:
        span = jnp.max(X - self.origin, 0, initial=0)  # stands in for a lengthscale
        return jnp.where(span > 0, 1 / span, 0)


class Coregional(Kernel):
    """The covariance between outputs, whose number 0, 1, ... is an input column.

    Multiply it by a kernel of the other columns. The correlation matrix is W Wᵀ + I, scaled to a
    unit diagonal, so each output keeps its own units.

    Args:
        outputs: How many outputs there are.
        variance: Each output's variance.
        mixing: W, of shape (outputs, rank). By default it can reach any correlation matrix.
        dims: The column of output numbers, by default the last.
    """

    mixing: Any
    variance: Any = positive(units="variance")

    def __init__(self, outputs: int, variance: Any = 1.0, mixing: Any = None, *, dims: Any = -1):
        self.dims = dims
        self.variance = as_parameter(variance, "variance") * np.ones(outputs)
        # W = 0 is a stationary point of the likelihood, from which no fit would move.
        default = np.tri(outputs, max(1, outputs - 1)) / 2
        self.mixing = default if mixing is None else as_owned(mixing, "mixing")
        if self.mixing.ndim != 2 or len(self.mixing) != outputs:
            raise ValueError(
                f"`mixing` must have shape ({outputs}, rank), not {self.mixing.shape}."
            )

    @property
    def outputs(self) -> int:
        return len(self.mixing)

    @property
    def covariance(self) -> Float[Array, "outputs outputs"]:
        """The covariance matrix of the outputs."""
        return self.replace(dims=None)(np.arange(len(self.mixing), dtype=self.mixing.dtype))

    def _lookup(self) -> Array:
        mixing = jnp.asarray(self.mixing)
        shared = matmul(mixing, mixing.T) + jnp.eye(len(mixing), dtype=mixing.dtype)
        scale = jnp.sqrt(self.variance / jnp.diag(shared))
        return shared * scale[:, None] * scale[None, :]

    def evaluate(self, x1: Point, x2: Point) -> Array:
        if len(x1) != 1:
            raise ValueError(f"`Coregional` takes one column, not {len(x1)}. Pick it with `dims=`.")
        return self._lookup()[x1[0].astype(jnp.int32), x2[0].astype(jnp.int32)]

    def check_domain(self, X: Points) -> Status:
        last = len(self.mixing) - 1
        return check(
            jnp.any(jnp.clip(jnp.round(X), 0, last) != X),
            f"The column that `Coregional` reads must hold output numbers from 0 to {last}.",
        )


class Outputs(NamedTuple):
    """The input column that holds output numbers, and how many outputs there are."""

    column: int
    number: int


def find_outputs(kernel: Kernel, columns: np.ndarray) -> Outputs | None:
    """Return the outputs of the first `Coregional` part of a kernel that is given `columns`."""
    for part, seen in readers(kernel, columns):
        if isinstance(part, Coregional):
            return Outputs(int(seen[0]), len(part.mixing))
    return None
