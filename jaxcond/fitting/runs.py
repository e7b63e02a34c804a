"""The runs of one call to `fit`: on the host after a search, or a single one under a transform."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcond.errors import collecting, poison
from jaxcond.fitting.coordinates import Loss, coordinates, evaluate, free_paths
from jaxcond.fitting.descent import Custom, Run, State, minimize
from jaxcond.fitting.diagnosis import IDLE, diagnose
from jaxcond.fitting.lbfgs import LBFGS
from jaxcond.fitting.result import Fit
from jaxcond.fitting.search import Optimum, search
from jaxcond.gp.likelihood import checked_likelihood, likelihood
from jaxcond.gp.model import GP, Rows, ready
from jaxcond.gp.solvers import Exact
from jaxcond.inputs import promote
from jaxcond.linalg.rows import chunked_under_vmap
from jaxcond.linalg.tuning import block_rows, tuning

# Up to this many points, the run from the given values and several optima get all the data.
MAX_THOROUGH_ROWS = 1500
POLISHED = 3
# A run that comes this close to a finished one in every coordinate, and is no lower, has joined it.
JOINING_DISTANCE = 0.2


@dataclasses.dataclass(frozen=True)
class Task:
    """The settings of one call to `fit`."""

    fixed: tuple[str, ...]
    optimizer: Any
    steps: int
    objective: Any

    def loss(self, gp: GP, rows: Rows) -> Loss:
        space, start = coordinates(gp, rows, free_paths(gp, self.fixed))
        if self.objective is None:
            return Loss(space, rows, start).resident()
        loss = Loss(space, rows, start, self.objective, np.ones((), start.dtype)).resident()
        value, slope = evaluate(loss, start)
        size = (abs(value) + abs(slope).sum()) / len(rows.y)
        return dataclasses.replace(loss, weight=1 / jnp.where((size > 0) & (size < 1), size, 1))

    def method(self, loss: Loss, root: Any = None) -> Any:
        count = len(loss.rows.y)
        if self.optimizer is not None:
            return Custom(self.optimizer, loss, float(count))
        # Steps on large data are dear, and a hundredth of a nat changes no conclusion.
        tolerance = min(1e-2, 1e-7 * max(1, count / 200) ** 4.3)
        return LBFGS.unscaled(tolerance, loss.start) if root is None else LBFGS(tolerance, root)


def fit_on_host(task: Task, starts: int | None, bar: Any, given: GP, rows: Rows) -> Fit:
    if np.isnan(np.asarray(rows.y)).all():
        raise ValueError("`y` holds no value that is not NaN, so there is nothing to fit.")
    # Neighbours and inducing points wait for the lengthscales that the search finds.
    postponed = starts != 1 and given.solver is not None and given.solver.picks_points
    if postponed:  # the search needs no objective, which would meet all the rows with `Exact`
        gp, filled = dataclasses.replace(given, solver=Exact()), rows
        loss = dataclasses.replace(task, objective=None).loss(gp, rows)
    else:
        gp, filled = ready(given, rows)
        loss = task.loss(gp, filled if task.objective is None else rows)
    if np.isinf(rows.y).any() or not (np.isfinite(rows.X).all() and np.isfinite(loss.start).all()):
        checked_likelihood(*ready(given, rows))  # raises, with the cause
    optima = search(loss, starts, bar) if starts != 1 and len(loss.start) else []
    if postponed:
        kernel = _finish(loss, optima[0].point)[0].kernel if optima else gp.kernel
        gp = dataclasses.replace(gp, solver=given.solver.renewed(kernel, rows.X, rows.y))
        loss = task.loss(gp, rows)
    best = _polish(task, loss, optima, bar)
    if not np.isfinite(best.value):
        checked_likelihood(gp, filled)
        raise ValueError("The objective or its gradient is not finite at any starting point.")
    model, penalty, noise_deficit = _finish(loss, best.point)
    score = np.asarray(penalty) - best.value
    if task.objective is not None:
        score = checked_likelihood(model, filled)
    notes = diagnose(loss, best.point, float(score), float(noise_deficit))
    return Fit(model, score, bool(best.converged), loss.scores(best.history), notes)


def _polish(task: Task, loss: Loss, optima: list[Optimum], bar: Any) -> Run:
    """Return the best run on all the data, from the search's optima and the given values."""
    function, start, runs = functools.partial(evaluate, loss), np.asarray(loss.start), list[Run]()
    same_coordinates = all(len(optimum.point) == len(start) for optimum in optima)
    thorough = same_coordinates and len(loss.rows.y) <= MAX_THOROUGH_ROWS
    # All lengthscales too long to have an effect count as one.
    ceiling = np.array([IDLE if p.units == "input" else np.inf for p in loss.space.entries()])

    def has_joined(state: State) -> bool:
        point, value = np.minimum(np.asarray(state.point), ceiling), float(state.value)
        gaps = (point - np.minimum(run.point, ceiling) for run in runs if run.value <= value)
        return any(abs(gap).max() < JOINING_DISTANCE for gap in gaps)

    def descend(point: np.ndarray, root: Any = None) -> None:
        runs.append(minimize(function, task.method(loss, root), point, task.steps, bar, has_joined))

    optima = optima[: 2 * POLISHED if thorough else POLISHED]
    if len(optima) > 1:
        optima.sort(key=lambda found: np.nan_to_num(function(found.extended(loss))[0], nan=np.inf))
    for optimum in optima[: POLISHED if thorough else 1]:
        descend(optimum.extended(loss), optimum.inverse_root())
    if thorough or not runs or np.isinf(runs[0].value) or function(start)[0] < runs[0].value:
        descend(start)
    return min(runs, key=lambda run: float(run.value))


@functools.partial(jax.jit, static_argnums=0)
def traced_fit(task: Task, gp: GP, rows: Rows) -> Fit:
    def run(gp: GP, rows: Rows) -> Fit:
        loss = task.loss(gp, rows)
        function = functools.partial(evaluate, loss)
        best = minimize(function, task.method(loss), loss.start, task.steps)
        failed = jnp.isinf(best.value) | jnp.isnan(rows.y).all()
        model, penalty, _ = _finish(loss, poison(best.point, failed))
        with collecting():
            score = penalty - best.value if task.objective is None else likelihood(model, rows)
        converged = best.converged & ~failed
        return Fit(model, poison(score, failed), converged, loss.scores(best.history))

    entries = len(rows.y) ** 2 if isinstance(gp.solver, Exact) else 64 * len(rows.y)
    return chunked_under_vmap(run, 1 if tuning().loops_are_cheap else block_rows(entries))(gp, rows)


@jax.jit
def _finish(loss: Loss, point: Array) -> tuple[GP, Array, Array]:
    model, _ = promote(loss.space.model(point), point)
    return model, loss.penalty(point), loss.noise_deficit(point)
