"""Condition a Gaussian process on data, all at once or a few points at a time."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcond.errors import checked, is_eager, is_traced, poison, report
from jaxcond.gp.means import Frame, frame_of
from jaxcond.gp.model import (
    GP,
    Rows,
    as_problem,
    as_rows,
    padded_rows,
    ready,
    report_unresolved,
    to_data,
)
from jaxcond.gp.solvers.base import Invertible, Predictor
from jaxcond.gp.solvers.exact import Exact, Factor
from jaxcond.inputs import as_new_points, cast, column_names, promote
from jaxcond.linalg.tolerances import resolution
from jaxcond.module import Module
from jaxcond.precision import in_precision

# Spare places for updates, at least. Each new allotment costs a copy and a compilation.
MIN_ROOM = 64


class Posterior(Module):
    """A Gaussian process conditioned on data: the result of `posterior` and `update`."""

    gp: GP  # as it was given, so that an update chooses the solver and its points again
    rows: Rows
    frame: Frame
    predictor: Predictor
    names: tuple[Any, ...] | None = eqx.field(static=True)  # of a DataFrame's columns
    room: int = eqx.field(static=True, default=0)  # spare places in a dense factor

    def as_inputs(self, X: Any) -> Any:
        return as_new_points(X, self.rows.X.shape[1], self.names)

    def invertible(self, name: str) -> Invertible:
        """Return the predictor, for a function that needs an exact solver."""
        if not isinstance(self.predictor, Invertible):
            raise ValueError(
                f"`{name}` needs the `Exact` or the `StateSpace` solver, "
                f"not `{type(self.gp.solver).__name__}`."
            )
        return self.predictor


def posterior(gp: GP, X: Any, y: Any) -> Posterior:
    """Condition on data, as for `log_marginal_likelihood`, once for any number of predictions.

    With zero noise the posterior interpolates, and inputs may repeat if their targets agree.
    """
    return _from_rows(*as_problem(gp, X, y), column_names(X))


def update(post: Posterior, X_more: Any, y_more: Any, noise: Any = None) -> Posterior:
    """Return the posterior given more data. With the `Exact` solver, each point costs O(n²).

    `noise` gives the new points' variances, which a model with per-point noise needs.
    """
    more = as_rows(post.as_inputs(X_more), y_more, noise)
    rows = _concatenated(post, more)
    if not isinstance(post.predictor, Factor):
        return _from_rows(post.gp, rows, post.names)
    (post.gp.solver or Exact()).prepared(post.gp.kernel, rows.X, rows.y)
    factor, room, filled = post.predictor, post.room, padded_rows(more, smallest=1)
    eager = is_eager(post, more)
    if room < len(filled.y):
        room = max(len(filled.y), MIN_ROOM, len(factor.points) // 16) if eager else len(filled.y)
        factor = in_precision(functools.partial(_with_room, room=room), factor, like=post.frame)
    extend = functools.partial(_extend, strict=not eager)
    arguments = post.gp, factor, post.frame, filled, len(post.rows.y), room
    extended, unresolved = in_precision(extend, *arguments, like=post.frame)
    if eager and unresolved:  # the new points must take part in the pivoting
        return _from_rows(post.gp, rows, post.names)
    factor = dataclasses.replace(extended, upper=factor.upper)
    return Posterior(post.gp, rows, post.frame, factor, post.names, room - len(more.y))


def _from_rows(gp: GP, rows: Rows, names: Any) -> Posterior:
    prepared, filled = ready(gp, rows)
    # A copy, so that later changes to the caller's arrays do not reach the posterior.
    rows = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, rows)
    frame, predictor = in_precision(_condition, prepared, filled, like=rows)
    return Posterior(gp, rows, frame, predictor, names)


def _concatenated(post: Posterior, more: Rows) -> Rows:
    rows = post.rows
    if (rows.noise is None) != (more.noise is None):
        if more.noise is None or callable(post.gp.noise):
            raise ValueError(
                "`update` needs `noise=` if, and only if, the model has per-point noise."
            )
        rows = as_rows(rows.X, rows.y, post.gp.noise)
    library: Any = jnp if is_traced(rows, more) else np

    def join(old: Any, new: Any) -> Any:
        old = library.asarray(old)
        return library.concatenate([old, library.asarray(new, old.dtype)])

    return jax.tree.map(join, rows, more)


def _poisoned(predictor: Any, bad: Array) -> Any:
    """Every result passes through the Gram matrix, so that is enough."""
    return dataclasses.replace(predictor, gram=poison(predictor.gram, bad))


@checked
def _condition(gp: GP, rows: Rows) -> tuple[Frame, Predictor]:
    gp, (X, y, _) = promote(gp, rows)
    frame = frame_of(X, y)
    data, bad = to_data(gp, rows, frame)
    bad |= gp.solver.report_data(data)
    predictor, unresolved, contradictory = gp.solver.condition(gp.kernel, data)
    bad |= report_unresolved(unresolved, data.X.dtype)
    bad |= report(
        contradictory,
        "No function that the kernel allows passes through these noise-free data: inputs that are "
        "the same, or nearly so, have different targets. Give the model some noise.",
    )
    return frame, _poisoned(predictor, bad)


_with_room = jax.jit(Factor.with_room, static_argnames="room")


@functools.partial(checked, static=("strict",))
def _extend(
    gp: GP, factor: Factor, frame: Frame, rows: Rows, first_row: Array, room: Array, strict: bool
) -> tuple[Factor, Array]:
    gp = cast(gp, factor.gram.dtype)
    data, bad = to_data(gp, rows, frame)
    factor = factor.extended(gp.kernel, data, first_row, room)
    unresolved = factor.share < 10 * resolution(len(factor.points), factor.share.dtype)
    if strict:
        bad |= report_unresolved(unresolved, data.X.dtype)
    return _poisoned(factor, bad), unresolved
