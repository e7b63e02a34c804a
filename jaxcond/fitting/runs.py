"""The runs of one call to `fit`: on the host after a search, or a single one under a transform."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from jaxcond.boundary import Checked, Status, check, public
from jaxcond.boundary.labels import Labels
from jaxcond.boundary.status import as_flags, failed, first_error
from jaxcond.fitting.coordinates import Loss, coordinates, evaluate, free_paths, outcome
from jaxcond.fitting.custom import Custom
from jaxcond.fitting.descent import GradientMethod, Paced, Restarted, Run, State, minimize
from jaxcond.fitting.diagnosis import IDLE, diagnose
from jaxcond.fitting.interpolation import least_noise_share, without_repeats
from jaxcond.fitting.lbfgs import LBFGS
from jaxcond.fitting.origins import with_origins
from jaxcond.fitting.result import Fit, Progress
from jaxcond.fitting.search import Optimum, search
from jaxcond.gp.likelihood import likelihood
from jaxcond.gp.means import frame_of
from jaxcond.gp.model import GP, Rows, ready, to_data
from jaxcond.gp.rounding import check_range
from jaxcond.gp.solvers import Exact
from jaxcond.linalg.rows import chunked_under_vmap
from jaxcond.linalg.tuning import Block

# Up to this many points, the run from the given values and several optima get all the data.
MAX_THOROUGH_ROWS = 1500
POLISHED = 3
# A run that comes this close to a finished one in every coordinate, and is no lower, has joined it.
JOINING_DISTANCE = 0.2
# The gain, in nats, at which L-BFGS stops, by number of rows; a power law joins the two. Steps on
# small data are cheap, and on large data a hundredth of a nat changes no conclusion.
TOLERANCES = {200: 1e-7, 2900: 1e-2}
# Roughly the array entries for each row that a solver of linear cost holds.
LINEAR_ENTRIES = 64
NO_TARGETS = "`y` holds no value that is not NaN, so there is nothing to fit."
NO_START = "The objective or its gradient is not finite at any starting point."
NO_INTERPOLANT = (
    "No function that the kernel allows passes through these noise-free data: inputs that are the "
    "same, or nearly so, have different targets, or the kernel is too rigid. Give the model some "
    "noise."
)
NO_DESCENT = (
    "The `optimizer` stood still or went uphill. Check the size and sign of its learning rate. "
    "One that takes the least loss to be zero, such as `polyak_sgd`, needs a lower `f_min`: the "
    "loss, which is minus the log-likelihood per observation, can be negative."
)
# An interpolating fit whose `Loss.excess` is above this has used rounding as a noise.
MAX_EXCESS = 1


@dataclasses.dataclass(frozen=True)
class Task:
    """The settings of one call to `fit`."""

    fixed: tuple[str, ...]
    optimizer: optax.GradientTransformation | None
    steps: int
    objective: Callable[[GP, Array, Array], Array] | None
    given: np.dtype  # in which the caller held the inputs
    interpolates: bool = False  # whether some noise is zero
    origins: tuple[str, ...] = ()  # the paths of the kernel's origins that are fitted

    def posed(self, gp: GP, rows: Rows) -> tuple["Task", GP, Rows, Status]:
        """Give the kernel its origins, and leave out repeats of noise-free observations."""
        gp, origins = with_origins(gp, rows, self.fixed)
        status = check_range(gp.kernel, rows.X, rows.y)
        if self.interpolates:
            rows, disagree = without_repeats(gp, rows)
            status += check(disagree, NO_INTERPOLANT)
        return dataclasses.replace(self, origins=origins), gp, rows, status

    def loss(self, gp: GP, rows: Rows) -> Loss:
        space, start = coordinates(gp, rows, free_paths(gp, self.fixed, self.origins))
        rounding = (
            np.asarray(least_noise_share(gp, rows), start.dtype) if self.interpolates else None
        )
        loss = Loss(space, rows, start, self.given, rounding=rounding)
        if self.objective is None:
            return loss.resident()
        loss = loss.replace(objective=self.objective, weight=np.ones((), start.dtype)).resident()
        value, slope = evaluate(loss, start)
        size = (abs(value) + abs(slope).sum()) / len(rows.y)
        return loss.replace(weight=1 / jnp.where((size > 0) & (size < 1), size, 1))

    def method(self, loss: Loss, root: np.ndarray | None = None) -> GradientMethod:
        count = len(loss.rows.y)
        if self.optimizer is not None:
            return Restarted(Custom(self.optimizer, loss, float(count)))
        tolerance = math.exp(np.interp(np.log(count), *np.log(list(TOLERANCES.items())).T))
        lbfgs = LBFGS.unscaled(tolerance, loss.start) if root is None else LBFGS(tolerance, root)
        return Restarted(Paced(lbfgs))

    def check_run(self, run: Run, excess: Array) -> Status:
        """Check that a run which found a finite loss did fit the model."""
        idle = self.optimizer is not None and Custom.was_idle(run)
        return check(excess > MAX_EXCESS, NO_INTERPOLANT) + check(jnp.asarray(idle), NO_DESCENT)


def fit_on_host(
    task: Task, starts: int | None, bar: Progress, labels: Labels | None, given: GP, rows: Rows
) -> Fit:
    if not rows.observed():
        raise ValueError(NO_TARGETS)
    task, given, rows, status = task.posed(given, rows)
    _raise_first(status)
    # Neighbours and inducing points wait for the lengthscales that the search finds.
    postponed = starts != 1 and given.solver is not None and given.solver.picks_points
    if postponed:  # the search needs no objective, which would meet all the rows with `Exact`
        gp, filled = given.replace(solver=Exact()), rows
        loss = dataclasses.replace(task, objective=None).loss(gp, rows)
    else:
        gp, filled = ready(given, rows)
        loss = task.loss(gp, filled if task.objective is None else rows)
    X, y, start = jax.device_get((rows.X, rows.y, loss.start))
    if np.isinf(y).any() or not (np.isfinite(X).all() and np.isfinite(start).all()):
        likelihood(*ready(given, rows), task.given)  # raises, with the cause
    optima = search(loss, starts, bar) if starts != 1 and len(loss.start) else []
    if postponed:
        kernel = outcome(loss, optima[0].point).model.kernel if optima else gp.kernel
        gp = gp.replace(solver=given.solver.renewed(kernel, rows.X, rows.y))
        loss = task.loss(gp, rows)
    best = _polish(task, loss, optima, bar)
    if not np.isfinite(best.value):
        likelihood(gp, filled, task.given)
        raise ValueError(NO_START)
    model, penalty, _, excess = outcome(loss, best.point)
    _raise_first(task.check_run(best, excess))
    score = np.asarray(penalty) - best.value
    if task.objective is not None:
        score = loss.likelihood(model, filled)
    notes = diagnose(loss, best.point, float(best.value), float(score), labels)
    return Fit(model, score, bool(best.converged), loss.scores(best.history), notes, bar.steps)


def _raise_first(status: Status) -> None:
    if error := first_error(as_flags(status)):
        raise error


def _polish(task: Task, loss: Loss, optima: list[Optimum], bar: Progress) -> Run:
    """Return the best run on all the data, from the search's optima and the given values."""
    function, start, runs = functools.partial(evaluate, loss), np.asarray(loss.start), list[Run]()
    same_coordinates = all(len(optimum.point) == len(start) for optimum in optima)
    thorough = same_coordinates and len(loss.rows.y) <= MAX_THOROUGH_ROWS
    # All lengthscales too long to have an effect count as one.
    ceiling = np.where(loss.space.lengths, IDLE, np.inf)

    def has_joined(state: State) -> bool:
        point, value = np.minimum(np.asarray(state.point), ceiling), float(state.value)
        gaps = (point - np.minimum(run.point, ceiling) for run in runs if run.value <= value)
        return any(abs(gap).max() < JOINING_DISTANCE for gap in gaps)

    def descend(point: np.ndarray, root: np.ndarray | None = None) -> None:
        runs.append(minimize(function, task.method(loss, root), point, task.steps, bar, has_joined))

    optima = optima[: 2 * POLISHED if thorough else POLISHED]
    if len(optima) > 1:
        optima.sort(key=lambda found: np.nan_to_num(function(found.extended(loss))[0], nan=np.inf))
    for optimum in optima[: POLISHED if thorough else 1]:
        descend(optimum.extended(loss), optimum.inverse_root())
    if thorough or not runs or np.isinf(runs[0].value) or function(start)[0] < runs[0].value:
        descend(start)
    return min(runs, key=lambda run: float(run.value))


@public(process=True)
def traced_fit(task: Task, gp: GP, rows: Rows) -> Checked[Fit]:
    def run(gp: GP, rows: Rows) -> tuple[Fit, Run, Array]:
        loss = task.loss(gp, rows)
        function = functools.partial(evaluate, loss)
        best = minimize(function, task.method(loss), loss.start, task.steps)
        model, penalty, _, excess = outcome(loss, best.point)
        score = penalty - best.value if task.objective is None else loss.likelihood(model, rows)
        score = jnp.where(jnp.isinf(best.value), jnp.nan, score)
        return Fit(model, score, best.converged, loss.scores(best.history), steps=0), best, excess

    _, status = to_data(gp, rows, task.given, frame_of(rows.X, rows.y))
    task, gp, rows, repeats = task.posed(gp, rows)
    entries = len(rows.y) * (LINEAR_ENTRIES if gp.solver.has_linear_cost else len(rows.y))
    fit, best, excess = chunked_under_vmap(run, Block(entries, rows.X.dtype))(gp, rows)
    status += check(jnp.isnan(rows.y).all(), NO_TARGETS) + repeats
    status += check(jnp.isnan(fit.log_likelihood), NO_START) + task.check_run(best, excess)
    return fit.replace(converged=fit.converged & ~failed(status)), status
