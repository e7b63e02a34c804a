"""Fit a Gaussian process's hyperparameters."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import optax
from jaxtyping import Array

from jaxcond.boundary import is_eager
from jaxcond.boundary.labels import Labels
from jaxcond.boundary.precision import Dtypes, on_host
from jaxcond.fitting.interpolation import interpolates
from jaxcond.fitting.result import Fit, progress_bar
from jaxcond.fitting.runs import Task, fit_on_host, traced_fit
from jaxcond.gp.centring import centred, moved
from jaxcond.gp.means import PerOutput, Trend, Weighted
from jaxcond.gp.model import GP, Rows, as_problem, ready
from jaxcond.kernels.nonstationary import find_outputs

STEPS, FIRST_ORDER_STEPS = 500, 2000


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
    points. With a `Coregional` kernel, each output gets its own mean and noise, and a `Linear`
    one gets an origin if the data lie far from zero.

    Args:
        gp: The model, with starting values.
        X: Shape (n,) or (n, d).
        y: Shape (n,) or (n, 1), with NaN for gaps.
        optimizer: An optax optimiser for the final run, in place of L-BFGS. It works on
            logarithms of the positive parameters, and on the loss per observation.
        steps: The most evaluations in a run on all the data: by default 500, or 2,000 with an
            `optimizer`.
        fixed: Field names, such as `"period"`, or dotted paths, such as `"kernel.parts.0"`.
        starts: How many local runs to search with. By default from 8 to 48, as the number of
            optima and the size of the data suggest. With 1 there is only the run from the given
            values, which also works under `jax.jit` and `jax.vmap`.
        objective: A function `(gp, X, y)` to maximise instead, such as a posterior density.
        progress: Whether to show a progress bar. By default, long runs in a terminal do.
    """
    steps = (STEPS if optimizer is None else FIRST_ORDER_STEPS) if steps is None else steps
    if steps < 1 or (starts is not None and starts < 1):
        raise ValueError(f"`steps` and `starts` must be at least 1, but are {steps} and {starts}.")
    fixed = (fixed,) if isinstance(fixed, str) else tuple(fixed)
    model, rows = as_problem(gp, X, y)
    labels, origin = model.labels, None
    model = _per_output(model, rows, fixed).replace(labels=None)
    if objective is None:  # an objective must see the data as they were given
        model, rows, origin = centred(model, rows)
    task = Task(fixed, optimizer, steps, objective, rows.X.dtype, interpolates(model, rows))
    if is_eager(gp, rows):
        with progress_bar(progress) as bar:
            run = functools.partial(fit_on_host, task, starts, bar, labels)
            result = on_host(Dtypes.of_process([model, rows], eager=True), run, model, rows)
    elif starts == 1:
        result = traced_fit(task, *ready(model, rows))
    else:
        raise ValueError("The search runs on the host. Under `jit` or `vmap`, pass `starts=1`.")
    return result.replace(model=_as_given(moved(result.model, origin, 1), gp, labels))


def _as_given(fitted: GP, gp: GP, labels: Labels | None) -> GP:
    """Put back what was taken out of the model, or resolved, for the fit."""
    noise = gp.noise if gp.has_noise_per_point else fitted.noise
    return fitted.replace(
        kernel=fitted.kernel.named_like(gp.kernel),
        noise=noise.replace(weights=gp.noise.weights) if isinstance(noise, Weighted) else noise,
        solver=gp.solver and fitted.solver,
        labels=labels or (None if gp.labels else gp.labels),
        noise_index=gp.noise_index,
    )


def _per_output(gp: GP, rows: Rows, fixed: tuple[str, ...]) -> GP:
    """Outputs in different units cannot share a mean or a noise."""
    changes: dict[str, Any] = {}
    if outputs := find_outputs(gp.kernel, np.arange(rows.X.shape[1])):
        column, count = outputs
        for name, value in ("noise", gp.noise), ("mean", gp.mean):
            if name not in fixed and not (callable(value) or isinstance(value, Trend)):
                changes[name] = PerOutput(value * np.ones(count, rows.X.dtype), column)
    return gp.replace(**changes)
