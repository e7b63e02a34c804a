"""Search among the likelihood's optima: scan, descend on a subset, and polish the best."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxcond.fitting.coordinates import Loss, evaluate
from jaxcond.fitting.descent import Run, minimize
from jaxcond.fitting.lbfgs import LBFGS, MAX_PRECONDITIONED
from jaxcond.fitting.starts import candidates, subset
from jaxcond.gp.model import padded_rows

# Up to these sizes the search sees all the data, and beyond them a subset.
MAX_DENSE_ROWS, MAX_LINEAR_ROWS = 640, 20_000
SUBSET_SHARE = 0.6
CANDIDATES_PER_START = 8
SEARCH_STEPS = 150
# Enough to rank optima, and to tell whether two runs ended at the same one.
SEARCH_TOLERANCE = 2e-3
SAME_OPTIMUM = 0.05
# By default the search ends after this many starts at most, or more where they are cheap.
STARTS, CHEAP_STARTS, MAX_CHEAP_ROWS = 12, 48, 200


class Optimum(NamedTuple):
    """A point that the search found, and a call that guesses the Hessian's inverse root there."""

    point: np.ndarray
    inverse_root: Callable[[], np.ndarray]

    def extended(self, loss: Loss) -> np.ndarray:
        """Append the solver's own coordinates, which the search leaves alone."""
        return np.append(self.point, np.asarray(loss.start)[len(self.point) :])


def search(whole: Loss, starts: int | None, bar: tqdm) -> list[Optimum]:
    """Return the distinct optima of a smaller problem, best first."""
    small = _small_problem(whole)
    function, start = functools.partial(evaluate, small), np.asarray(small.start)
    size, whole_size = (loss.rows.observed() for loss in (small, whole))
    method = LBFGS.unscaled(SEARCH_TOLERANCE, start)
    given, runs = minimize(function, method, start, SEARCH_STEPS, bar), list[Run]()
    groups = (starts or (CHEAP_STARTS if size <= MAX_CHEAP_ROWS else STARTS)) - 1
    points, scaling = candidates(small.space, small.rows, CANDIDATES_PER_START * groups)
    # The winner of each group starts a run, which leaves more variety than the overall best would.
    for group in np.split(points.astype(start.dtype), groups):
        point = _best_profiled(function, group, scaling, size)
        runs.append(minimize(function, method, point, SEARCH_STEPS, bar))
        if starts is None and _seems_complete(runs):
            break
    return [
        Optimum(run.point, functools.partial(_inverse_root, function, run.point, whole_size / size))
        for run in _distinct([given, *runs])
    ]


def _seems_complete(runs: list[Run]) -> bool:
    """After w optima in n runs, expect w (n − 1)/(n − w − 2) in all. Is that under w + ½?"""
    found = max(1, len(_distinct(runs)))
    return len(runs) >= 2 * found**2 + 3 * found + 2


def _distinct(runs: list[Run]) -> list[Run]:
    """Return the best run to each optimum, best first."""
    found: list[Run] = []
    for run in sorted(runs, key=lambda run: float(run.value)):
        if np.isfinite(run.value) and (not found or run.value > found[-1].value + SAME_OPTIMUM):
            found.append(run)
    return found


def _small_problem(loss: Loss) -> Loss:
    """Return a likelihood that is cheap enough to search. The solver is an exact one."""
    rows, solver = loss.rows, loss.space.gp.solver
    limit = MAX_LINEAR_ROWS if solver.has_linear_cost else MAX_DENSE_ROWS
    if len(rows.y) > limit:
        present = rows.observed()
        rows = subset(rows, limit if present <= limit else int(SUBSET_SHARE * limit))
    return loss.replace(rows=padded_rows(rows), objective=None, weight=None).resident()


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
