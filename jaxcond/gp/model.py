"""The Gaussian-process model, and its data in the form that solvers take."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcond.errors import report
from jaxcond.gp.means import Frame, Trend, as_mean, at_points, prior_mean
from jaxcond.gp.solvers import Solver, choose_solver
from jaxcond.gp.solvers.base import Data
from jaxcond.inputs import as_floats, as_points, cast
from jaxcond.kernels.base import Kernel, inverse_lengths
from jaxcond.linalg.tolerances import epsilon
from jaxcond.module import Module
from jaxcond.padding import padded
from jaxcond.parameters import report_parameters
from jaxcond.precision import in_precision

# Inputs may be rounded by this share of a lengthscale.
MAX_INPUT_ROUNDING = 0.01
PRECISION_REMEDY = (
    'Enable x64 with `jax.config.update("jax_enable_x64", True)`, or pass float64 NumPy data '
    "outside `jit`. Centring the inputs also saves digits."
)


class GP(Module):
    """A Gaussian process, observed with independent noise.

    Args:
        kernel: Its covariance function.
        noise: The noise variance: a number, one for each point, or a function of one point.
        mean: A number, a function of one point (any callable pytree), or a `Trend`.
        solver: One of `jaxcond.solvers`. `None` picks the fastest exact one.
    """

    kernel: Kernel
    noise: Any = eqx.field(
        default=1.0, converter=as_mean, metadata={"positive": True, "units": "variance"}
    )
    mean: Any = eqx.field(default=0.0, converter=as_mean, metadata={"units": "target"})
    solver: Any = None

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise TypeError(f"`kernel` must be a kernel, such as `RBF()`, but is {self.kernel!r}.")
        if not isinstance(self.solver, Solver | None) or isinstance(self.noise, Trend):
            raise TypeError("`solver` must be a solver, such as `Exact()`, and `noise` a variance.")

    @property
    def has_noise_per_point(self) -> bool:
        return not callable(self.noise) and jnp.ndim(self.noise) > 0


class Rows(NamedTuple):
    """Observations as the user gave them, in arrays."""

    X: Float[Array, "n d"]
    y: Float[Array, " n"]
    noise: Float[Array, " n"] | None  # per-point variances, which replace the model's


def as_rows(X: Any, y: Any, noise: Any = None, columns: int | None = None) -> Rows:
    """Convert observations and check their shapes."""
    X, y = as_points(X, "X", columns), as_floats(y, "y")
    if not len(X) or (y.shape not in ((len(X),), (len(X), 1)) and (len(X), y.shape) != (1, ())):
        raise ValueError(
            f"`y` must have shape (n,) or (n, 1) with n > 0, where `X` has n = {len(X)} rows, but "
            f"has shape {y.shape}. For several outputs, stack them and use `Coregional`."
        )
    return Rows(X, y.reshape(len(X)), as_point_noise(noise, len(X)))


def as_point_noise(noise: Any, count: int) -> Any:
    """Return one noise variance for each of `count` points."""
    if noise is None:
        return None
    noise = as_floats(noise, "noise")
    if noise.shape not in ((), (count,), (count, 1)):
        raise ValueError(f"`noise` must be one variance or {count}, but has shape {noise.shape}.")
    return noise.reshape(-1) if noise.ndim else noise.repeat(count)


def as_problem(gp: GP, X: Any, y: Any) -> tuple[GP, Rows]:
    """Move per-point noise from the model to the rows."""
    if not isinstance(gp, GP):
        raise TypeError(f"Expected a `GP(kernel)`, but got {type(gp).__name__}.")
    if gp.has_noise_per_point:
        return dataclasses.replace(gp, noise=0.0), as_rows(X, y, gp.noise)
    return gp, as_rows(X, y)


def ready(gp: GP, rows: Rows) -> tuple[GP, Rows]:
    """Return the model with a solver that is prepared for the rows, and the rows padded for it."""
    noise = gp.noise if rows.noise is None else rows.noise
    solver = gp.solver or choose_solver(gp.kernel, rows.X, noise)
    solver = in_precision(solver.prepared, gp.kernel, rows.X, rows.y, like=rows)
    filled = rows if solver.picks_points else padded_rows(rows)
    return dataclasses.replace(gp, solver=solver), filled


def padded_rows(rows: Rows, smallest: int = 32) -> Rows:
    """Add missing observations, so that data sets of similar size share compiled code."""
    X, y, noise = padded(rows, smallest)
    if len(y) > len(rows.y):
        y[len(rows.y) :] = np.nan
    return Rows(X, y, noise)


def prepare(gp: GP, X: Any, y: Any = None) -> GP:
    """Return the model with its solver's neighbours or inducing points chosen for `X`.

    Eager calls do this themselves, and traced calls need it done. Given `y`, rows whose target is
    NaN are left out of the choice.
    """
    points = as_points(X, "X")
    rows = as_rows(points, np.zeros(len(points), points.dtype) if y is None else y)
    if gp.solver is None:
        return gp
    solver = in_precision(gp.solver.renewed, gp.kernel, rows.X, rows.y, like=rows)
    return dataclasses.replace(gp, solver=solver)


def report_points(kernel: Kernel, X: Float[Array, "n d"]) -> Bool[Array, ""]:
    """Report inputs that the kernel cannot take, or cannot tell apart in their given dtype."""
    bad = report(~jnp.isfinite(X).all(), "The inputs hold NaN or infinity. Only `y` may have gaps.")
    bad |= kernel.report_domain(kernel.columns(X))
    if X.dtype == jnp.float32:
        rounding = epsilon(X.dtype) / 2 * jnp.max(abs(X), 0, initial=0)
        bad |= report(
            jnp.any(rounding * inverse_lengths(kernel, X.shape[1]) > MAX_INPUT_ROUNDING),
            f"In float32, the inputs are rounded by over 1% of a lengthscale. {PRECISION_REMEDY}",
        )
    return bad


def report_noise(noise: Float[Array, " n"]) -> Bool[Array, ""]:
    return report(
        ~jnp.all((noise >= 0) & (noise < jnp.inf)), "A noise variance is negative or not finite."
    )


def to_data(gp: GP, rows: Rows, frame: Frame) -> tuple[Data, Bool[Array, ""]]:
    """Return what a solver works on, in the frame's dtype, and whether the input is bad."""
    bad = report_parameters(gp) | report_points(gp.kernel, rows.X)
    rows = cast(rows, frame.level.dtype)
    present = ~jnp.isnan(rows.y)
    bad |= report(jnp.isinf(rows.y).any(), "`y` holds infinity. Only NaN marks a gap.")
    noise = jnp.where(present, at_points(gp.noise, rows.X) if rows.noise is None else rows.noise, 1)
    known, basis = prior_mean(gp, frame, rows.X)
    bad |= report_noise(noise) | report(~jnp.isfinite(known).all(), "The mean is not finite.")
    columns = jnp.column_stack([jnp.where(present, rows.y, known) - known, basis])
    return Data(rows.X, jnp.where(present[:, None], columns, 0), noise, present), bad


def report_unresolved(unresolved: Bool[Array, ""], dtype: Any) -> Bool[Array, ""]:
    return report(
        unresolved,
        f"The noise is too small for {jax.dtypes.canonicalize_dtype(dtype).name} to resolve: the "
        "covariance of the data is singular to rounding, or the kernel is not positive definite. "
        + (PRECISION_REMEDY if dtype == jnp.float32 else "")
        + " Raise the noise, or drop repeated inputs. An `Exact` posterior takes a noise of 0.",
    )
