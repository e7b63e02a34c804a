"""Search among the likelihood's optima: scan, descend on a subset, and polish the best."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcond.fitting.coordinates import Loss, evaluate
from jaxcond.fitting.descent import Run, minimize
from jaxcond.fitting.lbfgs import LBFGS
from jaxcond.fitting.starts import candidates, subset
from jaxcond.gp.model import padded_rows
from jaxcond.gp.solvers import Exact, StateSpace

# Up to these sizes the search sees all the data, and beyond them a subset.
MAX_SEARCH_ROWS = {Exact: 640, StateSpace: 20_000}
SUBSET_ROWS = 384
CANDIDATES_PER_START = 8
SEARCH_STEPS = 150
# Enough to rank optima, and to tell whether two runs ended at the same one.
SEARCH_TOLERANCE = 2e-3
SAME_OPTIMUM = 0.05
# The search ends early if this many starts all reach one optimum.
UNANIMOUS = 6
MAX_PRECONDITIONED = 64


def search(loss: Loss, starts: int, bar: Any) -> list[tuple[np.ndarray, Callable[[], np.ndarray]]]:
    """Return promising points, best first, each with a guess at the Hessian's inverse root.

    The solver's own coordinates, which come last, keep their values.
    """
    small, weight = _small_problem(loss)
    function = functools.partial(evaluate, jax.device_put(small))
    points = _scan(function, small, starts - 1)
    method = LBFGS(SEARCH_TOLERANCE, np.eye(min(len(small.start), MAX_PRECONDITIONED), dtype=points.dtype))
    given, runs = minimize(function, method, np.asarray(small.start), SEARCH_STEPS, bar), []
    for point in points:
        runs.append(minimize(function, method, point, SEARCH_STEPS, bar))
        if len(runs) >= UNANIMOUS and np.ptp([run.value for run in runs]) < SAME_OPTIMUM:
            break
    distinct: list[Run] = []
    for run in sorted([given, *runs], key=lambda run: float(run.value)):
        if np.isfinite(run.value) and all(abs(run.value - x.value) > SAME_OPTIMUM for x in distinct):
            distinct.append(run)
    rest = np.asarray(loss.start)[len(small.start) :]
    return [
        (np.append(run.point, rest), functools.partial(_inverse_root, function, run.point, weight))
        for run in distinct
    ]


def _small_problem(loss: Loss) -> tuple[Loss, float]:
    """Return the likelihood that the search descends, and how many times more data there are."""
    gp, rows = loss.space.gp, loss.rows
    count = np.sum(~np.isnan(rows.y))
    limit = MAX_SEARCH_ROWS.get(type(gp.solver), MAX_SEARCH_ROWS[Exact])
    if count > limit:
        rows = subset(rows, max(SUBSET_ROWS, limit // 2) if limit > MAX_SEARCH_ROWS[Exact] else SUBSET_ROWS)
    if type(gp.solver) not in MAX_SEARCH_ROWS:
        gp = dataclasses.replace(gp, solver=Exact())
    space = dataclasses.replace(loss.space, gp=gp)
    rows = rows if rows is loss.rows and gp is loss.space.gp else padded_rows(rows)
    small = Loss(space, rows, np.asarray(loss.start)[: len(space.entries())])
    return small, count / max(1, np.sum(~np.isnan(rows.y)))


def _scan(function: Callable[..., Any], loss: Loss, count: int) -> np.ndarray:
    """Return the best candidates, each with its overall variance moved to the optimum."""
    points, scaling = candidates(loss.space, loss.rows, CANDIDATES_PER_START * count)
    points = points.astype(loss.start.dtype)
    values, gradients = map(np.array, zip(*(function(point) for point in points), strict=True))
    size = np.sum(~np.isnan(loss.rows.y))
    # The slope along `scaling` is half of n minus the quadratic form, which gives the profile.
    with np.errstate(invalid="ignore"):
        ratio = np.clip(1 - 2 * (gradients @ scaling) / size, 1e-3, 1e3)
    values = values - size / 2 * (ratio - 1 - np.log(ratio))
    points += np.nan_to_num(np.log(ratio))[:, None] * scaling
    # The winner of each group is kept, which leaves more variety than the overall best would.
    groups = np.nan_to_num(values, nan=np.inf).reshape(count, -1)
    winners = groups.argmin(1) + CANDIDATES_PER_START * np.arange(count)
    return points[winners]


def _inverse_root(function: Callable[..., Any], point: np.ndarray, weight: float) -> np.ndarray:
    """Estimate the Hessian by differences, and scale it up to the whole data."""
    size, step = min(len(point), MAX_PRECONDITIONED), 1e-2
    moves = step * np.eye(size, len(point), dtype=point.dtype)
    hessian = np.array([np.subtract(function(point + x)[1], function(point - x)[1]) for x in moves])
    hessian = np.nan_to_num(hessian.reshape(size, len(point))[:, :size]) / (2 * step)
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    return (axes / np.sqrt(weight * abs(curvatures) + 0.5) @ axes.T).astype(point.dtype)
