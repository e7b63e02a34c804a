"""Fit a Gaussian process's hyperparameters."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from jaxcond.errors import collecting, is_eager, poison
from jaxcond.fitting.coordinates import Loss, Space, coordinates, evaluate, free_paths
from jaxcond.fitting.descent import Custom, Run, minimize
from jaxcond.fitting.diagnosis import diagnose
from jaxcond.fitting.lbfgs import LBFGS
from jaxcond.fitting.result import Fit, progress_bar
from jaxcond.fitting.scales import output_roles
from jaxcond.fitting.search import MAX_PRECONDITIONED, search
from jaxcond.gp.likelihood import checked_likelihood, likelihood
from jaxcond.gp.means import PerOutput
from jaxcond.gp.model import GP, Rows, as_problem, ready
from jaxcond.gp.solvers import Exact
from jaxcond.inputs import promote
from jaxcond.linalg.rows import chunked_under_vmap
from jaxcond.linalg.tuning import block_rows, tuning
from jaxcond.precision import in_precision

STARTS = 12
STEPS, FIRST_ORDER_STEPS = 500, 2000
# Up to this many points, the run from the given values and several optima get all the data.
MAX_THOROUGH_ROWS = 1500
POLISHED = 3


def fit(
    gp: GP,
    X: Any,
    y: Any,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    fixed: str | Iterable[str] = (),
    starts: int | None = None,
    objective: Callable[[GP, Array, Array], Array] | None = None,
    progress: bool | None = None,
) -> Fit:
    """Maximise the marginal likelihood, in the data's own units.

    The search starts from the data's scales as well as from the model's values. It fits the
    kernel, a constant or callable mean, the noise unless that is zero or per point, and inducing
    points. With a `Coregional` kernel, each output gets its own mean and noise.

    Args:
        gp: The model, with starting values.
        X: Shape (n,) or (n, d).
        y: Shape (n,) or (n, 1), with NaN for gaps.
        optimizer: An optax optimiser for the final run, in place of L-BFGS. It works on
            logarithms of the positive parameters, and on the loss per observation.
        steps: The most evaluations in a run on all the data: by default 500, or 2,000 with an
            `optimizer`.
        fixed: Field names, such as `"period"`, or dotted paths, such as `"kernel.parts.0"`.
        starts: How many local runs to search with, by default 12. With 1 there is only the run
            from the given values, which also works under `jax.jit` and `jax.vmap`.
        objective: A function `(gp, X, y)` to maximise instead, such as a posterior density.
        progress: Whether to show a progress bar. By default, long runs do.
    """
    steps = (STEPS if optimizer is None else FIRST_ORDER_STEPS) if steps is None else steps
    starts = STARTS if starts is None else starts
    if min(steps, starts) < 1:
        raise ValueError(f"`steps` and `starts` must be at least 1, but are {steps} and {starts}.")
    fixed = (fixed,) if isinstance(fixed, str) else tuple(fixed)
    model, rows = as_problem(gp, X, y)
    model = _per_output(model, rows, fixed)
    if is_eager(gp, rows):
        with progress_bar(progress) as bar:
            task = _Task(fixed, optimizer, steps, objective, bar)
            result = in_precision(functools.partial(task.fit, starts=starts), model, rows, like=rows)
    elif starts == 1:
        result = _traced_fit(*ready(model, rows), task=_Task(fixed, optimizer, steps, objective, None))
    else:
        raise ValueError("The search runs on the host. Under `jit` or `vmap`, pass `starts=1`.")
    given = {"solver": None} if gp.solver is None else {}
    given |= {"noise": gp.noise} if gp.has_noise_per_point else {}
    return dataclasses.replace(result, model=dataclasses.replace(result.model, **given))


def _per_output(gp: GP, rows: Rows, fixed: tuple[str, ...]) -> GP:
    """Outputs in different units cannot share a mean or a noise."""
    changes = {}
    for column, count in output_roles(gp, rows.X.shape[1])[:1]:
        for name in {"noise", "mean"} - set(fixed):
            if isinstance(value := getattr(gp, name), float | np.ndarray | np.floating | jax.Array):
                changes[name] = PerOutput(value * np.ones(count, rows.X.dtype), column)
    return dataclasses.replace(gp, **changes)


@dataclasses.dataclass(frozen=True)
class _Task:
    """The settings of one call to `fit`."""

    fixed: tuple[str, ...]
    optimizer: Any
    steps: int
    objective: Any
    bar: Any

    def loss(self, gp: GP, rows: Rows) -> Loss:
        free = free_paths(gp, self.fixed)
        origin, unit, start = coordinates(gp, rows, free)
        return Loss(Space(gp, origin, unit, free), rows, start, self.objective)

    def descend(self, loss: Loss, start: Any, root: Any = None) -> Run:
        count = len(loss.rows.y)
        if self.optimizer is not None:
            method: Any = Custom(self.optimizer, loss, float(count))
        else:
            # Steps on large data are dear, and a thousandth of a nat changes no conclusion.
            tolerance = min(3e-3, 1e-7 * max(1, count / 200) ** 3.5)
            plain = np.eye(min(len(start), MAX_PRECONDITIONED), dtype=start.dtype)
            method = LBFGS(tolerance, plain if root is None else root)
        return minimize(functools.partial(evaluate, loss), method, start, self.steps, self.bar)

    def fit(self, given: GP, rows: Rows, starts: int) -> Fit:
        gp, filled = ready(given, rows)
        if np.isnan(jnp.nanmax(filled.y)):
            raise ValueError("`y` holds no value that is not NaN, so there is nothing to fit.")
        loss = self.loss(gp, filled if self.objective is None else rows)
        points = search(loss, starts, self.bar) if starts > 1 and len(loss.start) else []
        if points and not gp.solver.takes_padding:
            # Neighbours and inducing points are chosen again, in the lengthscales just found.
            found = dataclasses.replace(_model(loss.space, points[0][0]), solver=given.solver)
            gp = dataclasses.replace(gp, solver=(given.solver.renewed)(found.kernel, rows.X, rows.y))
            loss = self.loss(gp, rows)
            points = [(np.append(p[: self._own(loss)], loss.start[self._own(loss) :]), r) for p, r in points]
        loss = jax.device_put(loss) if jax.device_count() == 1 else loss
        best = min(self._runs(loss, points), key=lambda run: float(run.value))
        model, penalty, noise_deficit = _finish(loss, best.point)
        score = penalty - best.value
        if self.objective is not None or not np.isfinite(best.value):
            score = checked_likelihood(model if np.isfinite(best.value) else gp, filled)
        if not np.isfinite(best.value):
            raise ValueError("The objective or its gradient is not finite at any starting point.")
        notes = diagnose(loss, best.point, float(score), float(noise_deficit))
        return Fit(model, score, bool(best.converged), -best.history, notes)

    def _own(self, loss: Loss) -> int:
        return sum(p.units != "location" for p in loss.space.entries())

    def _runs(self, loss: Loss, points: list[tuple[np.ndarray, Callable[[], Any]]]) -> list[Run]:
        """Polish the search's best points on all the data, and run from the given values."""
        start = np.asarray(loss.start)
        thorough = len(loss.rows.y) <= MAX_THOROUGH_ROWS and len(start) == self._own(loss)
        points = points[: 2 * POLISHED if thorough else POLISHED]
        if len(points) > 1:
            points.sort(key=lambda found: np.nan_to_num(evaluate(loss, found[0])[0], nan=np.inf))
        runs = [self.descend(loss, point, root()) for point, root in points[: POLISHED if thorough else 1]]
        if thorough or not runs or not np.isfinite(runs[0].value) or evaluate(loss, start)[0] < runs[0].value:
            runs.append(self.descend(loss, start))
        return runs


_model = jax.jit(Space.model)


@jax.jit
def _finish(loss: Loss, point: Array) -> tuple[GP, Array, Array]:
    return promote(loss.space.model(point), point)[0], loss.penalty(point), loss.noise_deficit(point)


@functools.partial(jax.jit, static_argnames="task")
def _traced_fit(gp: GP, rows: Rows, task: _Task) -> Fit:
    def run(gp: GP, rows: Rows) -> Fit:
        loss = task.loss(gp, rows)
        best = task.descend(loss, loss.start)
        failed = jnp.isinf(best.value)
        model, penalty, _ = _finish(loss, poison(best.point, failed))
        with collecting():
            score = penalty - best.value if task.objective is None else likelihood(model, rows)
        return Fit(model, poison(score, failed), best.converged, -best.history)

    entries = len(rows.y) ** 2 if isinstance(gp.solver, Exact) else 64 * len(rows.y)
    return chunked_under_vmap(run, 1 if tuning().loops_are_cheap else block_rows(entries))(gp, rows)
