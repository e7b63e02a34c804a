"""Search among the likelihood's optima: scan, descend on a subset, and polish the best."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxcond.fitting.coordinates import Loss, evaluate
from jaxcond.fitting.descent import Run, minimize
from jaxcond.fitting.lbfgs import LBFGS
from jaxcond.fitting.starts import candidates, subset
from jaxcond.gp.model import padded_rows
from jaxcond.gp.solvers import Exact, StateSpace

# Up to these sizes the search sees all the data, and beyond them a subset.
MAX_SEARCH_ROWS: dict[type, int] = {Exact: 640, StateSpace: 20_000}
SUBSET_SHARE = 0.6
CANDIDATES_PER_START = 8
SEARCH_STEPS = 150
# Enough to rank optima, and to tell whether two runs ended at the same one.
SEARCH_TOLERANCE = 2e-3
SAME_OPTIMUM = 0.05
# The search ends early if this many starts, and half of those asked for, all reach one optimum.
UNANIMOUS = 6
MAX_PRECONDITIONED = 64


class Optimum(NamedTuple):
    """A point that the search found, and a call that guesses the Hessian's inverse root there."""

    point: np.ndarray
    inverse_root: Callable[[], np.ndarray]

    def extended(self, loss: Loss) -> np.ndarray:
        """Append the solver's own coordinates, which the search leaves alone."""
        return np.append(self.point, np.asarray(loss.start)[len(self.point) :])


def search(whole: Loss, starts: int, bar: Any) -> list[Optimum]:
    """Return the distinct optima of a smaller problem, best first."""
    small = _small_problem(whole)
    function = functools.partial(evaluate, small)
    size, whole_size = (np.sum(~np.isnan(loss.rows.y)) for loss in (small, whole))
    start = np.asarray(small.start)
    method = LBFGS(SEARCH_TOLERANCE, np.eye(min(len(start), MAX_PRECONDITIONED), dtype=start.dtype))
    given, runs = minimize(function, method, start, SEARCH_STEPS, bar), []
    points, scaling = candidates(small.space, small.rows, CANDIDATES_PER_START * (starts - 1))
    # The winner of each group starts a run, which leaves more variety than the overall best would.
    for group in np.split(points.astype(start.dtype), starts - 1):
        point = _best_profiled(function, group, scaling, size)
        runs.append(minimize(function, method, point, SEARCH_STEPS, bar))
        if (
            len(runs) >= max(UNANIMOUS, starts // 2)
            and np.ptp([run.value for run in runs]) < SAME_OPTIMUM
        ):
            break
    distinct: list[Run] = []
    for run in sorted([given, *runs], key=lambda run: float(run.value)):
        if np.isfinite(run.value) and all(
            abs(run.value - x.value) > SAME_OPTIMUM for x in distinct
        ):
            distinct.append(run)
    return [
        Optimum(run.point, functools.partial(_inverse_root, function, run.point, whole_size / size))
        for run in distinct
    ]


def _small_problem(loss: Loss) -> Loss:
    """Return an exact likelihood that is cheap enough to search."""
    gp, rows = loss.space.gp, loss.rows
    limit = MAX_SEARCH_ROWS.get(type(gp.solver), MAX_SEARCH_ROWS[Exact])
    large = np.sum(~np.isnan(rows.y)) > limit
    if type(gp.solver) not in MAX_SEARCH_ROWS:
        gp = dataclasses.replace(gp, solver=Exact())
    elif not large and loss.objective is None:
        return loss
    space = dataclasses.replace(loss.space, gp=gp)
    rows = subset(rows, int(SUBSET_SHARE * limit)) if large or len(rows.y) > limit else rows
    return Loss(space, padded_rows(rows), np.asarray(loss.start)[: len(space.entries())])


def _best_profiled(
    function: Callable[..., Any], points: np.ndarray, scaling: np.ndarray, size: int
) -> np.ndarray:
    """Return the best point, once each has its overall variance moved to the optimum."""
    values, gradients = map(np.array, zip(*map(function, points), strict=True))
    # The slope along `scaling` is half of n minus the quadratic form, which gives the profile.
    with np.errstate(invalid="ignore"):
        ratio = np.clip(1 - 2 * (gradients @ scaling) / size, 1e-3, 1e3)
    values = values - size / 2 * (ratio - 1 - np.log(ratio))
    points += np.nan_to_num(np.log(ratio))[:, None] * scaling
    return points[np.nan_to_num(values, nan=np.inf).argmin()]


def _inverse_root(function: Callable[..., Any], point: np.ndarray, weight: float) -> np.ndarray:
    """Estimate the Hessian by differences, and scale it up to the whole data."""
    size, step = min(len(point), MAX_PRECONDITIONED), 3e-3
    moves = step * np.eye(size, len(point), dtype=point.dtype)
    gradients = np.array([function(point + move)[1] for move in (0, *moves)])[:, :size]
    hessian = np.nan_to_num(gradients[1:] - gradients[0]) / step
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    return (axes / np.sqrt(weight * abs(curvatures) + 0.5) @ axes.T).astype(point.dtype)
