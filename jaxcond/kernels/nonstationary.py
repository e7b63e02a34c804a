"""Kernels that depend on where two points are, and not only on their difference."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcond.errors import report
from jaxcond.inputs import as_floats, as_parameter
from jaxcond.kernels.base import Combination, Kernel, Point, Points
from jaxcond.kernels.stationary import per_column
from jaxcond.linalg.products import einsum, matmul
from jaxcond.linalg.tolerances import epsilon
from jaxcond.parameters import positive


class Linear(Kernel):
    """variance · xᵀx′. A vector `variance` gives one for each column."""

    variance: Any = positive(1.0, "variance")

    def evaluate(self, x1: Point, x2: Point) -> Array:
        return einsum("d,d->", x1 * per_column(self.variance, "variance", len(x1)), x2)


class Brownian(Kernel):
    """variance · (min(x, x′) − origin), in one column, from `origin` on. That is not fitted."""

    variance: Any = positive(1.0, "variance")
    origin: float = eqx.field(default=0.0, static=True, converter=float)

    def evaluate(self, x1: Point, x2: Point) -> Array:
        if len(x1) != 1:
            raise ValueError(f"`Brownian` takes one column, not {len(x1)}. Pick it with `dims=`.")
        return self.variance * (jnp.minimum(x1[0], x2[0]) - self.origin)

    def report_domain(self, X: Points) -> Array:
        span = jnp.max(X - self.origin, initial=0)
        rounded = (span > 0) & (epsilon(X.dtype) * abs(self.origin) > 0.02 * span)
        return report(
            jnp.any(self.origin > X),
            f"An input lies before the `Brownian` kernel's origin, {self.origin}. Lower `origin=`.",
        ) | report(
            rounded,
            "The inputs are rounded by over 1% of their distance from the `Brownian` kernel's "
            "origin. Enable x64, or centre them on it.",
        )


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
        self.mixing = default if mixing is None else as_floats(mixing, "mixing")
        if self.mixing.ndim != 2 or len(self.mixing) != outputs:
            raise ValueError(
                f"`mixing` must have shape ({outputs}, rank), not {self.mixing.shape}."
            )

    @property
    def covariance(self) -> Float[Array, "outputs outputs"]:
        """The covariance matrix of the outputs."""
        mixing = jnp.asarray(self.mixing)
        shared = matmul(mixing, mixing.T) + jnp.eye(len(mixing), dtype=mixing.dtype)
        scale = jnp.sqrt(self.variance / jnp.diag(shared))
        return shared * scale[:, None] * scale[None, :]

    def evaluate(self, x1: Point, x2: Point) -> Array:
        if len(x1) != 1:
            raise ValueError(f"`Coregional` takes one column, not {len(x1)}. Pick it with `dims=`.")
        return self.covariance[x1[0].astype(jnp.int32), x2[0].astype(jnp.int32)]

    def report_domain(self, X: Points) -> Array:
        last = len(self.mixing) - 1
        return report(
            jnp.any(jnp.clip(jnp.round(X), 0, last) != X),
            f"The column that `Coregional` reads must hold output numbers from 0 to {last}.",
        )


class Outputs(NamedTuple):
    """The input column that holds output numbers, and how many outputs there are."""

    column: int
    number: int


def find_outputs(kernel: Kernel, columns: np.ndarray) -> Outputs | None:
    """Return the outputs of the first `Coregional` part of a kernel that is given `columns`."""
    columns = kernel.columns(columns)
    if isinstance(kernel, Combination):
        return next(filter(None, (find_outputs(part, columns) for part in kernel.parts)), None)
    return Outputs(int(columns[0]), len(kernel.mixing)) if isinstance(kernel, Coregional) else None
