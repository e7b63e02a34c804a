"""The Gaussian-process model, and its data in the form that solvers take."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxcond.boundary import Checked, Module, Status, check, is_eager, storable
from jaxcond.boundary.inputs import as_data, as_floats, as_points
from jaxcond.boundary.labels import (
    UNSETTLED,
    Aside,
    Labels,
    labels_of,
    matched_points,
    names_in,
    with_labels,
)
from jaxcond.boundary.padding import CUBIC_RUNGS, LINEAR_RUNGS, padded
from jaxcond.boundary.tables import Names, check_same_rows, index_of
from jaxcond.gaussian.linear import check_noise
from jaxcond.gp.means import Frame, Trend, Weighted, as_mean, at_points, prior_mean
from jaxcond.gp.rounding import check_rounding, way_to_float64
from jaxcond.gp.solvers import Solver, choose_solver
from jaxcond.gp.solvers.base import Data
from jaxcond.kernels.base import Kernel, Points
from jaxcond.parameters import check_parameters


@with_labels
class GP(Module):
    """A Gaussian process, observed with independent noise.

    Args:
        kernel: Its covariance function.
        noise: The noise variance: a number, one for each point, or a function of one point.
        mean: A number, a function of one point (any callable pytree), or a `Trend`.
        solver: One of `jaxcond.solvers`. `None` picks the fastest exact one.
        labels: What `fit` and `prepare` remember of labelled inputs. Later ones are matched to it.
    """

    kernel: Kernel
    noise: Any = eqx.field(default=1.0, metadata={"positive": True, "units": "variance"})
    mean: Any = eqx.field(default=0.0, converter=as_mean, metadata={"units": "target"})
    solver: Any = None  # a `Solver`, once the model is `ready`
    labels: Labels | None = eqx.field(default=UNSETTLED, kw_only=True, static=True, repr=False)
    noise_index: Aside | None = eqx.field(init=False, static=True, repr=False, default=None)

    def __check_init__(self) -> None:
        index = index_of(self.noise)  # to compare with that of the inputs
        vars(self).update(
            noise=as_mean(self.noise), noise_index=Aside(index) if index is not None else None
        )
        if not isinstance(self.kernel, Kernel):
            raise TypeError(f"`kernel` must be a kernel, such as `RBF()`, but is {self.kernel!r}.")
        if not isinstance(self.solver, Solver | None) or isinstance(self.noise, Trend):
            raise TypeError("`solver` must be a solver, such as `Exact()`, and `noise` a variance.")

    @property
    def names(self) -> Names | None:
        """The names of the input columns, if it was fitted to labelled data."""
        return names_in(self.labels)

    @property
    def has_noise_per_point(self) -> bool:
        return not callable(self.noise) and jnp.ndim(self.noise) > 0


@storable
class Rows(NamedTuple):
    """Observations as the user gave them, in arrays."""

    X: Float[Array, "n d"]
    y: Float[Array, " n"]
    noise: Float[Array, " n"] | None  # replaces the model's, or multiplies a `Weighted` one

    def observed(self) -> int:
        """Count the concrete targets that are not gaps."""
        return int(np.sum(~np.isnan(np.asarray(self.y))))


def as_rows(X: Any, y: Any, noise: Any = None, columns: int | None = None) -> Rows:
    """Convert observations and check their shapes."""
    X, y = as_points(X, "X", columns), as_data(y, "y")
    if not len(X) or (y.shape not in ((len(X),), (len(X), 1)) and (len(X), y.shape) != (1, ())):
        raise ValueError(
            f"`y` must have shape (n,) or (n, 1) with n > 0, where `X` has n = {len(X)} rows, but "
            f"has shape {y.shape}. For several outputs, stack them and use `Coregional`."
        )
    return Rows(X, y.reshape(len(X)), as_point_noise(noise, len(X)))


def as_point_noise(
    noise: Any, count: int, integers: DTypeLike = np.float64
) -> Float[Array, " count"] | None:
    """Return one noise variance for each of `count` points."""
    if noise is None:
        return None
    noise = as_floats(noise, "noise", integers)
    if noise.shape not in ((), (count,), (count, 1)):
        raise ValueError(f"`noise` must be one variance or {count}, but has shape {noise.shape}.")
    return noise.reshape(-1) if noise.ndim else noise.repeat(count)


def as_problem(gp: GP, X: Any, y: Any) -> tuple[GP, Rows]:
    """Match the inputs to the model by name, and move per-point noise from it to the rows."""
    gp, X = _by_position(gp, X, y)
    if gp.has_noise_per_point:
        return gp.replace(noise=0.0), as_rows(X, y, gp.noise)
    if isinstance(gp.noise, Weighted) and gp.noise.weights is not None:
        return gp.replace(noise=gp.noise.replace(weights=None)), as_rows(X, y, 1 / gp.noise.weights)
    return gp, as_rows(X, y)


def _by_position(gp: GP, X: Any, y: Any) -> tuple[GP, Points]:
    """Return the model with the inputs' labels, and with numbers in place of columns' names."""
    if not isinstance(gp, GP):
        raise TypeError(f"Expected a `GP(kernel)`, but got {type(gp).__name__}.")
    check_same_rows(X=X, y=y, noise=gp.noise_index.value if gp.noise_index else None)
    X, labels = matched_points(X, "X", labels_of(gp))
    return (gp.numbered(labels) if labels else gp).replace(labels=labels, noise_index=None), X


def ready(gp: GP, rows: Rows, keeps_points: bool = True) -> tuple[GP, Rows]:
    """Return the model with a solver that is prepared for the rows, and the rows padded for it.

    If the caller `keeps_points` that the solver picks, they must suit the rows as they are.
    """
    solver = gp.solver or choose_solver(gp.kernel, rows.X)
    with jax.transfer_guard("allow"):  # points are chosen on the host
        solver = solver.prepared(gp.kernel, rows.X, rows.y)
    rungs = LINEAR_RUNGS if solver.has_linear_cost else CUBIC_RUNGS
    if not solver.picks_points:
        rows = padded_rows(rows, rungs=rungs)
    elif not keeps_points and is_eager(gp) and (more := padded_rows(rows, 1, rungs)) is not rows:
        with jax.transfer_guard("allow"):
            solver, rows = solver.padded(more.X), more
    return gp.replace(solver=solver, labels=None), rows


def padded_rows(rows: Rows, smallest: int = 32, rungs: int = CUBIC_RUNGS) -> Rows:
    """Add missing observations, so that data sets of similar size share compiled code."""
    return padded(rows, smallest, rows.y, rungs)


def prepare(gp: GP, X: Any, y: Any = None) -> GP:
    """Return the model with its solver's neighbours or inducing points chosen for `X`.

    Eager calls do this themselves, and traced calls need it done. Given `y`, rows whose target is
    NaN are left out of the choice.
    """
    model, X = _by_position(gp, X, y)
    rows = as_rows(X, np.zeros(len(X), X.dtype) if y is None else y)
    with jax.transfer_guard("allow"):
        solver = model.solver and model.solver.renewed(model.kernel, rows.X, rows.y)
    return gp.replace(solver=solver, labels=model.labels)


def check_points(kernel: Kernel, X: Points, given: np.dtype, frame: Frame) -> Status:
    """Check that the kernel takes the inputs, and that rounding has not blurred them.

    `given` is the dtype in which the caller held them.
    """
    status = check(
        ~jnp.isfinite(X).all(),
        "The inputs hold NaN or infinity, or a number that is far from the dates of the data. "
        "Only `y` may have gaps.",
    )
    status += kernel.check_domain(kernel.columns(X))
    return status + check_rounding(kernel, X, given, frame)


def noise_of(gp: GP, rows: Rows) -> Float[Array, " n"]:
    """Return each row's noise variance."""
    if rows.noise is None:
        return at_points(gp.noise, rows.X)
    return (
        rows.noise * at_points(gp.noise, rows.X) if isinstance(gp.noise, Weighted) else rows.noise
    )


def to_data(gp: GP, rows: Rows, given: np.dtype, frame: Frame) -> Checked[Data]:
    """Return what a solver works on."""
    present = ~jnp.isnan(rows.y)
    noise = jnp.where(present, noise_of(gp, rows), 1)
    known, basis = prior_mean(gp, frame, rows.X)
    columns = jnp.column_stack([jnp.where(present, rows.y, known) - known, basis])
    return Data(rows.X, jnp.where(present[:, None], columns, 0), noise, present), (
        check_parameters(gp)
        + check_points(gp.kernel, rows.X, given, frame)
        + check(jnp.isinf(rows.y).any(), "`y` holds infinity. Only NaN marks a gap.")
        + check_noise(noise)
        + check(~jnp.isfinite(known).all(), "The mean is not finite.")
    )


def check_resolved(unresolved: Bool[Array, ""], dtype: np.dtype) -> Status:
    return check(
        unresolved,
        f"The noise is too small for {dtype.name} to resolve: the covariance of the data is "
        "singular to rounding, or the kernel is not positive definite. Raise the noise, or drop "
        "repeated inputs. An exact solver's posterior takes a noise of 0."
        + (f" {way_to_float64()}" if dtype == np.float32 else ""),
    )
