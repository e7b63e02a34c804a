"""The line search in `fit` against optax's two, on the same losses and from the same starts."""

import functools

import jax
import numpy as np
import optax

import jaxcond as jc
from bench.harness import compare
from bench.processes import smooth_data
from jaxcond.fitting.coordinates import evaluate
from jaxcond.fitting.descent import minimize
from jaxcond.fitting.lbfgs import LBFGS
from jaxcond.fitting.result import progress_bar
from jaxcond.fitting.runs import Task
from jaxcond.fitting.starts import candidates
from jaxcond.gp.model import as_problem, ready

STARTS, STEPS, TOLERANCE = 8, 500, 1e-4


def ours(loss, start):
    """Return the least loss, and the number of evaluations."""
    method, function = LBFGS.unscaled(TOLERANCE, start), functools.partial(evaluate, loss)
    run = minimize(function, method, start, STEPS, progress_bar(False))
    return run.value, len(run.history)


@functools.partial(jax.jit, static_argnums=0)
def optax_step(optimizer, loss, point, state):
    function = loss.__call__
    value, grad = optax.value_and_grad_from_state(function)(point, state=state)
    move, state = optimizer.update(grad, state, point, value=value, grad=grad, value_fn=function)
    return point + move, state, state[-1].value, state[-1].info.num_linesearch_steps


def by_optax(optimizer, loss, point):
    """Like `ours`, which also stops after two lines in a row that gain less than the tolerance."""
    # Without weak types in the first state, the step compiles once.
    state, values, count = jax.tree.map(np.asarray, optimizer.init(point)), [np.inf] * 2, 1
    while count < STEPS:
        point, state, value, evaluations = optax_step(optimizer, loss, point, state)
        values.append(float(value))
        count += int(evaluations)
        if not np.any(-np.diff(values[-3:]) >= TOLERANCE):
            break
    return np.nanmin(values), count


def from_each(descend, loss, starts):
    return np.array([descend(loss, start) for start in starts])


def summary(runs):
    values, counts = runs.T
    return f"{counts.sum():.0f} evaluations, best {values.min():.3f}, mean {values.mean():.3f}"


def line_search(settings):
    k = jc.kernels
    cases = [
        ("RBF", k.RBF(), 100, 1),
        ("RBF, 8 lengthscales", k.RBF(np.ones(8)), 256, 8),
        ("Matern52 + Linear", k.Matern52(np.ones(3)) + k.Linear(), 256, 3),
        ("Matern32 series", k.Matern32(), 5000, 1),
    ]
    backtracking = optax.scale_by_backtracking_linesearch(20, store_grad=True)
    optimizers = {
        "optax, zoom": optax.lbfgs(memory_size=20),
        "optax, backtracking": optax.lbfgs(memory_size=20, linesearch=backtracking),
    }
    for name, kernel, rows, columns in settings.pick(cpu=cases, small=cases[:1]):
        X, y = (x.astype(settings.dtype) for x in smooth_data(rows, columns))
        loss = Task((), None, STEPS, None, X.dtype).loss(*ready(*as_problem(jc.GP(kernel), X, y)))
        starts = candidates(loss.space, loss.rows, STARTS)[0].astype(settings.dtype)
        peers = {
            peer: functools.partial(from_each, functools.partial(by_optax, optimizer), loss, starts)
            for peer, optimizer in optimizers.items()
        }
        job = f"{STARTS} runs of L-BFGS, {name}, n={rows:,}"
        own = functools.partial(from_each, ours, loss, starts)
        compare(job, own, peers, describe=summary, rounds=3)


JOBS = [line_search]
