"""Condition a Gaussian process on data, all at once or a few points at a time."""

import functools
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxcond.boundary import OK, Checked, Status, Stored, check, is_eager, public
from jaxcond.boundary.labels import Labels, matched_points
from jaxcond.boundary.module import stackable
from jaxcond.boundary.padding import padded_size, rearranged
from jaxcond.boundary.precision import working_dtype
from jaxcond.boundary.tables import Names, check_same_rows
from jaxcond.gp.centring import about, centred, rows_about
from jaxcond.gp.means import Frame, Origin, Weighted, frame_of
from jaxcond.gp.model import (
    GP,
    Rows,
    as_problem,
    as_rows,
    check_resolved,
    padded_rows,
    ready,
    to_data,
)
from jaxcond.gp.solvers.base import Invertible
from jaxcond.gp.solvers.exact import Exact
from jaxcond.kernels.base import Points

# Spare places for updates, at least. Each new allotment costs a copy and a compilation.
MIN_ROOM = 64


class Conditioned(Stored):
    """What holds a model with the labels of its data, to which new inputs are matched."""

    gp: eqx.AbstractVar[GP]
    frame: eqx.AbstractVar[Frame]

    @property
    def names(self) -> Names | None:
        """The names of the input columns, if they had any."""
        return self.gp.names

    def as_inputs(self, X: Any) -> Points:
        def known() -> Array:
            return about(self.frame.origin, rearranged(lambda _, x: x[None], self.frame.centre), 1)

        return matched_points(X, "X_new", self.gp.labels, len(self.frame.centre), known)[0]

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if names := fields.get("names"):  # format 1
            fields = fields | {"gp": fields["gp"].replace(labels=Labels(names))}
        super().__setstate__(fields)


class Posterior(Conditioned):
    """A Gaussian process conditioned on data: the result of `posterior` and `update`."""

    # The solver is as it was given, so that an update chooses it and its points again. If the
    # frame has an origin, the model and the rows are relative to that.
    gp: GP
    rows: Rows
    frame: Frame
    predictor: Any  # a `Predictor`
    room: int = eqx.field(static=True, default=0)  # spare places in a dense factor

    @property
    def anchor(self) -> Array:
        return self.predictor.gram

    def padded(self) -> Self:
        """Return it in a shape that nearby numbers of rows share."""
        return self.replace(rows=padded_rows(self.rows), room=0)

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
    gp, rows, origin = centred(*as_problem(gp, X, y))
    return _from_rows(gp, rows, rows.X.dtype, origin)


@stackable
def update(post: Posterior, X_more: Any, y_more: Any, noise: Any = None) -> Posterior:
    """Return the posterior given more data. With the `Exact` solver, each point costs O(n²).

    `noise` gives the new points' variances, which a model with per-point noise needs.
    """
    check_same_rows(X_more=X_more, y_more=y_more, noise=noise)
    if isinstance(post.gp.noise, Weighted):
        if noise is not None:
            raise ValueError("The rows have weights, so new ones take the model's noise.")
        noise = 1.0
    more = as_rows(post.as_inputs(X_more), y_more, noise)
    given, more = more.X.dtype, rows_about(post.frame.origin, more)
    rows = _joined(post, more)
    with working_dtype(post.anchor.dtype):
        if post.predictor.grows:
            (post.gp.solver or Exact()).prepared(post.gp.kernel, rows.X, rows.y)
            if grown := _grown(post, more, given):
                return grown.replace(rows=rows)
        fresh = _from_rows(post.gp, rows, given, post.frame.origin)
    return fresh.replace(data_dtype=post.data_dtype)


def check_intact(anchor: Array) -> Status:
    return check(
        jnp.isnan(anchor[0, 0]),
        "The posterior holds NaN: it was built from bad input under a transform. "
        "`jaxcond.explain` names the cause.",
    )


def _from_rows(gp: GP, rows: Rows, given: np.dtype, origin: Origin | None) -> Posterior:
    prepared, filled = ready(gp, rows, keeps_points=False)
    post = _conditioned(prepared, filled, given, origin)
    solver = post.gp.solver if prepared.solver is gp.solver else gp.solver
    return post.replace(
        gp=post.gp.replace(solver=solver, labels=gp.labels),
        rows=post.kept(rows),
        predictor=post.predictor.resized(len(rows.y)),
    )


@public(process=True)
def _conditioned(gp: GP, rows: Rows, given: np.dtype, origin: Origin | None) -> Checked[Posterior]:
    frame = frame_of(rows.X, rows.y)._replace(origin=origin)
    data, status = to_data(gp, rows, given, frame)
    predictor, unresolved, contradictory = gp.solver.condition(gp.kernel, data)
    status += gp.solver.check_data(data) + _check_solved(unresolved, contradictory, data.X.dtype)
    return Posterior(gp, rows, frame, predictor).replace(rows=None), status


def _check_solved(unresolved: Bool[Array, ""], contradictory: Array, dtype: np.dtype) -> Status:
    return check_resolved(unresolved, dtype) + check(
        contradictory,
        "No function that the kernel allows passes through these noise-free data: inputs that are "
        "the same, or nearly so, have different targets. Give the model some noise.",
    )


def _joined(post: Posterior, more: Rows) -> Rows:
    rows = post.rows
    if (rows.noise is None) != (more.noise is None):
        if more.noise is None or callable(post.gp.noise):
            raise ValueError(
                "`update` needs `noise=` if, and only if, the model has per-point noise."
            )
        count = len(rows.y)
        rows = rows._replace(noise=rearranged(lambda xp, x: xp.full(count, x), post.gp.noise))

    def join(xp: Any, old: Array, new: Array) -> Array:
        return xp.concatenate([old, new.astype(old.dtype)])

    return jax.tree.map(functools.partial(rearranged, join), rows, more)


def _grown(post: Posterior, more: Rows, given: np.dtype) -> Posterior | None:
    """Add the rows to the factor. An eager call gives up if they must take part in pivoting."""
    eager, used, room = is_eager(post, more), len(post.rows.y), post.room
    state = post.replace(rows=None, room=0)  # these change with every update, and would recompile
    needed = padded_size(len(more.y)) if is_eager(more) else len(more.y)
    if room < needed:
        room = max(needed, MIN_ROOM, post.predictor.terms // 16) if eager else needed
        state = _with_room(state, room)
    grown = _extended(state, np.int32(used), np.int32(room), eager, given, more)
    if eager and jax.device_get(grown.predictor.share) == 0:
        return None
    factor = grown.predictor.replace(upper=state.predictor.upper)
    return post.replace(predictor=factor, room=room - len(more.y))


@public(process=True)
def _with_room(post: Posterior, room: int) -> Checked[Posterior]:
    return post.replace(predictor=post.predictor.with_room(room)), OK


@public(process=True, pad=functools.partial(padded_rows, smallest=1))
def _extended(
    post: Posterior, used: Array, room: Array, may_give_up: bool, given: np.dtype, rows: Rows
) -> Checked[Posterior]:
    data, status = to_data(post.gp, rows, given, post.frame)
    factor, doubtful, unresolved, contradictory = post.predictor.extended(
        post.gp.kernel, data, used, room
    )
    if may_give_up:
        factor = factor.replace(share=jnp.where(doubtful, 0, factor.share))
    else:
        status += _check_solved(unresolved, contradictory, data.X.dtype)
    return post.replace(predictor=factor, gp=None, frame=None), status
