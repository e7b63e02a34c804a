"""A model's free parameters as one vector without units, and the loss as a function of it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcond.errors import collecting
from jaxcond.fitting.descent import Vector
from jaxcond.fitting.regression import MAX_REGRESSED, regress
from jaxcond.fitting.scales import typical_values
from jaxcond.gp.likelihood import likelihood
from jaxcond.gp.means import at_points
from jaxcond.gp.model import GP, Rows
from jaxcond.inputs import is_float, promote
from jaxcond.linalg.products import matvec
from jaxcond.linalg.tolerances import epsilon, resolution
from jaxcond.module import Module
from jaxcond.parameters import parameters

# A positive parameter is held within this factor of its typical value, or of its start.
LOG_RANGE = {"input": np.log(1e7), "variance": np.log(1e14), None: np.log(1e5)}
# The noise is held this factor above the least that the factorisation resolves.
NOISE_MARGIN = 10
# Names that `fixed` takes even where they hold nothing to fit.
ALWAYS_KNOWN = "noise", "mean", "origin", "points", "solver", "solver.points"


def free_paths(gp: GP, fixed: Iterable[str]) -> tuple[str, ...]:
    """Return the paths of the leaves that are fitted."""
    paths = [p.path for p in parameters(gp) if is_float(p.value)]
    held: set[str] = set()
    for name in fixed:
        matches = {path for path in paths if f".{name}." in f".{path}."}
        if not matches and name not in ALWAYS_KNOWN:
            raise ValueError(f"`fixed` names {name!r}, but the parameters are {', '.join(paths)}.")
        held |= matches
    return tuple(path for path in paths if path not in held)


class Space(Module):
    """Coordinates in which zero is typical of the data. Positive parameters enter as logarithms.

    A positive parameter that is given as zero stays zero.
    """

    gp: GP
    origin: Vector
    unit: Vector
    axes: Float[Array, "k k"]  # replace the units of the coordinates that are `regressed`
    free: tuple[str, ...] = eqx.field(static=True)

    def entries(self) -> list[Any]:
        """Return the parameter that each coordinate belongs to."""
        return [
            p for p in parameters(self.gp) if p.path in self.free for _ in range(np.size(p.value))
        ]

    def regressed(self) -> np.ndarray:
        """Return the coordinates of a callable mean's parameters, unless they are too many."""
        own = [p.path.startswith("mean.") and not (p.positive or p.units) for p in self.entries()]
        return np.flatnonzero(own if sum(own) <= MAX_REGRESSED else [])

    def model(self, point: Vector) -> GP:
        moves = self.unit * point
        if len(self.axes):
            moves = moves.at[self.regressed()].set(matvec(self.axes, point[self.regressed()]))
        return self.with_values(self.origin + moves)

    def with_values(self, values: Vector) -> GP:
        leaves, start = [], 0
        for path, value, positive, _, _ in parameters(self.gp):
            if path in self.free:
                part = values[start : start + jnp.size(value)].reshape(jnp.shape(value))
                value = jnp.where(value == 0, 0, jnp.exp(part)) if positive else part
                start += part.size
            leaves.append(value)
        return jax.tree.unflatten(jax.tree.structure(self.gp), leaves)

    def reach(self) -> np.ndarray:
        """Return how far each coordinate may stray from zero."""
        return np.array([LOG_RANGE[p.units] if p.positive else np.inf for p in self.entries()])


@functools.partial(jax.jit, static_argnames="free")
def coordinates(gp: GP, rows: Rows, free: tuple[str, ...]) -> tuple[Space, Vector]:
    """Return the coordinates of the leaves in `free`, and the model's own point."""
    gp, rows = promote(gp, rows)
    parts = [jnp.zeros((3, 0), rows.X.dtype)]
    for p, (typical, unit) in zip(parameters(gp), typical_values(gp, rows, set(free)), strict=True):
        if p.path in free:
            typical, unit, value = jnp.broadcast_arrays(typical, unit, p.value)
            if p.positive:
                typical = jnp.log(jnp.where(typical == 0, 1, typical))
                value = jnp.where(value == 0, typical, jnp.log(value))
            parts.append(jnp.stack([typical, unit, (value - typical) / unit]).reshape(3, -1))
    origin, unit, point = jnp.hstack(parts).astype(rows.X.dtype)
    space = Space(gp, origin, unit, jnp.eye(0, dtype=unit.dtype), free)
    if not len(own := space.regressed()):
        return space, point

    def mean(values: Vector, X: Array) -> Array:
        return at_points(space.with_values((origin + unit * point).at[own].set(values)).mean, X)

    centre, axes, given = regress(mean, origin[own], rows)
    return Space(gp, origin.at[own].set(centre), unit, axes, free), point.at[own].set(given)


class Loss(Module):
    """The negative objective, plus walls that keep a run where rounding does not rule."""

    space: Space
    rows: Rows
    start: Vector  # the walls never exclude it
    objective: Callable[..., Array] | None = eqx.field(static=True, default=None)
    weight: Any = None  # brings an objective in tiny units up to the size of a log-likelihood

    def __call__(self, point: Vector) -> Array:
        gp, rows = promote(self.space.model(point), self.rows)
        if self.objective is None:
            with collecting():
                score = likelihood(gp, rows)
        else:
            whole = gp if rows.noise is None else eqx.tree_at(lambda gp: gp.noise, gp, rows.noise)
            score = jnp.asarray(self.objective(whole, rows.X, rows.y), point.dtype).reshape(())
            score *= self.weight
        return self.penalty(point) - score

    def scores(self, values: Any) -> Any:
        """Return the objective, in its own units, for these values of the loss."""
        return -values if self.weight is None else -values / self.weight

    def resident(self) -> "Loss":
        """Put the host's arrays on the device once, instead of at every evaluation."""
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), self)

    def penalty(self, point: Vector) -> Array:
        reach = jnp.maximum(self.space.reach().astype(point.dtype), abs(self.start))
        beyond = jnp.append(abs(point) - reach, self.noise_deficit(point))
        count = jnp.sum(~jnp.isnan(self.rows.y)).astype(point.dtype)
        return count * jnp.sum(jnp.maximum(beyond, 0) ** 2)

    def noise_deficit(self, point: Vector) -> Array:
        """Return the logarithm of the factor by which a fitted noise is below its floor."""
        gp, X = promote(self.space.model(point), self.rows.X)
        if not any(path.startswith("noise") for path in self.space.free):
            return jnp.array(-jnp.inf, X.dtype)
        # A few points are enough, and all of them would cost as much as a linear-time likelihood.
        X = lax.slice_in_dim(X, 0, len(X), 1 + len(X) // 64)
        noise, signal = at_points(gp.noise, X), gp.kernel.diagonal(X)
        floor = NOISE_MARGIN * resolution(len(self.rows.X), X.dtype)
        ratio = jnp.where(noise > 0, signal / jnp.where(noise > 0, noise, 1), 0)
        return jnp.log(floor * ratio.max() + epsilon(X.dtype))


@jax.jit
def evaluate(loss: Loss, point: Vector) -> tuple[Array, Vector]:
    return jax.value_and_grad(loss)(point)
