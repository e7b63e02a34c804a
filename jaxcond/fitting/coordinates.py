"""A model's free parameters as one vector without units, and the loss as a function of it."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcond.boundary import Module
from jaxcond.boundary.module import is_float
from jaxcond.boundary.status import explaining
from jaxcond.fitting.descent import Scalar, Vector
from jaxcond.fitting.interpolation import least_noise_share, log_excess, with_rounding
from jaxcond.fitting.regression import MAX_REGRESSED, regress
from jaxcond.fitting.scales import targets_of, typical_values
from jaxcond.gp.likelihood import likelihood
from jaxcond.gp.means import at_points
from jaxcond.gp.model import GP, Rows
from jaxcond.linalg.products import matvec
from jaxcond.linalg.tolerances import epsilon
from jaxcond.parameters import Parameter, parameters

# A positive parameter is held within this factor of its typical value, or of its start.
LENGTH_RANGE, VARIANCE_RANGE, OTHER_RANGE = 1e7, 1e14, 1e5
# Names that `fixed` takes even where they hold nothing to fit.
ALWAYS_KNOWN = "noise", "mean", "origin", "points", "solver", "solver.points"


def names_path(name: str, path: str) -> bool:
    """Return whether a name in `fixed` covers the leaf at `path`."""
    return f".{name}." in f".{path}."


def free_paths(gp: GP, fixed: Iterable[str], origins: Collection[str] = ()) -> tuple[str, ...]:
    """Return the paths of the leaves that are fitted. Of kernels' origins, only `origins` are."""
    paths = [p.path for p in parameters(gp) if is_float(p.value)]
    # A solver's numbers are settings, such as a tolerance, unless their field declares otherwise.
    plain = (p.path for p in parameters(gp) if not (p.positive or p.units))
    held = {path for path in plain if path.startswith("solver.")}
    held |= {p.path for p in parameters(gp) if p.units == "origin" and p.path not in origins}
    for name in fixed:
        matches = {path for path in paths if names_path(name, path)}
        if not matches and name not in ALWAYS_KNOWN and not name.endswith(".origin"):
            raise ValueError(f"`fixed` names {name!r}, but the parameters are {', '.join(paths)}.")
        held |= matches
    return tuple(path for path in paths if path not in held)


class Space(Module):
    """Coordinates in which zero is typical of the data. Scales enter as logarithms.

    A scale keeps its sign, so one that is given as zero stays zero.
    """

    gp: GP
    origin: Vector
    unit: Vector
    logarithmic: Bool[Array, " p"]
    lengths: Bool[Array, " p"]  # flags the coordinates that are logarithms of a length
    variances: Bool[Array, " p"]  # and of a variance
    reach: Vector  # how far each coordinate may stray from zero
    axes: Float[Array, "k k"]  # replace the units of the coordinates that are `regressed`
    free: tuple[str, ...] = eqx.field(static=True)

    def entries(self) -> list[Parameter]:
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
        for path, value, *_ in parameters(self.gp):
            if path in self.free:
                own = slice(start, start := start + jnp.size(value))
                part, is_log = (
                    x[own].reshape(jnp.shape(value)) for x in (values, self.logarithmic)
                )
                scale = jnp.sign(value) * jnp.exp(jnp.where(is_log & (value != 0), part, 0))
                value = jnp.where(is_log, scale, part)
            leaves.append(value)
        return jax.tree.unflatten(jax.tree.structure(self.gp), leaves)


@functools.partial(jax.jit, static_argnames="free")
def coordinates(gp: GP, rows: Rows, free: tuple[str, ...]) -> tuple[Space, Vector]:
    """Return the coordinates of the leaves in `free`, and the model's own point."""
    parts, typicals = [jnp.zeros((6, 0), rows.X.dtype)], typical_values(gp, rows, set(free))
    for p in parameters(gp):
        if p.path in free:
            value, typical, unit, *flags = jnp.broadcast_arrays(p.value, *typicals[p.path])
            size = value if p.positive else abs(value)  # a negative "positive" shows as NaN
            is_log, log_typical = flags[0], jnp.log(jnp.where(typical == 0, 1, abs(typical)))
            typical = jnp.where(is_log, log_typical, typical)
            value = jnp.where(is_log, jnp.where(value == 0, typical, jnp.log(size)), value)
            point = (value - typical) / jnp.where(unit == 0, 1, unit)
            fields = [x.astype(rows.X.dtype) for x in (typical, unit, point, *flags)]
            parts.append(jnp.stack(fields).reshape(6, -1))
    origin, unit, point, *flags = jnp.hstack(parts)
    is_log, lengths, variances = (flag > 0 for flag in flags)
    ranges = jnp.select(
        [lengths, variances, is_log], [LENGTH_RANGE, VARIANCE_RANGE, OTHER_RANGE], np.inf
    )
    reach, axes = jnp.log(ranges.astype(unit.dtype)), jnp.eye(0, dtype=unit.dtype)
    space = Space(gp, origin, unit, is_log, lengths, variances, reach, axes, free)
    if not len(own := space.regressed()):
        return space, point

    def mean(values: Vector, X: Array) -> Array:
        return at_points(space.with_values((origin + unit * point).at[own].set(values)).mean, X)

    centre, axes, given = regress(mean, origin[own], rows)
    return space.replace(origin=origin.at[own].set(centre), axes=axes), point.at[own].set(given)


class Loss(Module):
    """The negative objective, plus a penalty on parameters so extreme that rounding would show."""

    space: Space
    rows: Rows
    start: Vector  # the range that is free of penalty always includes it
    given: np.dtype = eqx.field(static=True)  # the dtype in which the caller held the inputs
    objective: Callable[..., Array] | None = eqx.field(static=True, default=None)
    weight: Scalar = None  # brings an objective in tiny units up to the size of a log-likelihood
    rounding: Scalar = None  # if some noise is zero: the share of the variance that stands in

    def __call__(self, point: Vector) -> Array:
        gp, rows = self.space.model(point), self.rows
        with explaining(False):  # a trial point that fails is no error
            if self.objective is None:
                return self.penalty(point) - self.likelihood(gp, rows)
            whole = gp if rows.noise is None else gp.replace(noise=rows.noise)
            score = jnp.asarray(self.objective(whole, rows.X, rows.y), point.dtype).reshape(())
        return self.penalty(point) - self.weight * score

    def likelihood(self, gp: GP, rows: Rows) -> Array:
        rows = rows if self.rounding is None else with_rounding(gp, rows, self.rounding)
        return likelihood(gp, rows, self.given)

    def scores(self, values: Vector) -> Vector:
        """Return the objective, in its own units, for these values of the loss."""
        return -values if self.weight is None else -values / self.weight

    def resident(self) -> "Loss":
        """Put the host's arrays on the device once, instead of at every evaluation."""
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), self)

    def penalty(self, point: Vector) -> Array:
        reach = jnp.maximum(self.space.reach, abs(self.start))
        beyond = jnp.append(
            abs(point) - reach, jnp.stack([self.noise_deficit(point), self.excess(point)])
        )
        count = jnp.sum(~jnp.isnan(self.rows.y)).astype(point.dtype)
        return count * jnp.sum(jnp.maximum(beyond, 0) ** 2)

    def noise_deficit(self, point: Vector) -> Array:
        """Return the logarithm of the factor by which a fitted noise is below its floor."""
        gp, X = self.space.model(point), self.rows.X
        if not any(path.startswith("noise") for path in self.space.free):
            return jnp.array(-jnp.inf, X.dtype)
        # A few points are enough, and all of them would cost as much as a linear-time likelihood.
        X = lax.slice_in_dim(X, 0, len(X), 1 + len(X) // 64)
        noise, signal = at_points(gp.noise, X), gp.kernel.diagonal(X)
        # The quotient's derivative squares the noise, which may leave float32's range.
        unit = lax.stop_gradient(jnp.where(noise > 0, noise, 1))
        ratio = jnp.where(noise > 0, signal / unit / jnp.where(noise > 0, noise / unit, 1), 0)
        return jnp.log(least_noise_share(gp, self.rows) * ratio.max() + epsilon(X.dtype))

    def excess(self, point: Vector) -> Array:
        """Return how far the fit has raised the variance, to make rounding stand in for a noise."""
        if self.rounding is None:
            return jnp.zeros((), point.dtype)
        variance = targets_of(self.space.gp, self.rows, self.space.free).by_row
        own, typical = (
            log_excess(self.space.model(x), self.rows, self.rounding, variance)
            for x in (point, 0 * point)
        )
        return own - lax.stop_gradient(typical)


@jax.jit
def evaluate(loss: Loss, point: Vector) -> tuple[Array, Vector]:
    return jax.value_and_grad(loss)(point)


class Outcome(NamedTuple):
    """The model at a point, and the terms of `Loss` that hold it in bounds."""

    model: GP
    penalty: Array
    noise_deficit: Array
    excess: Array


@jax.jit
def outcome(loss: Loss, point: Vector) -> Outcome:
    bounds = loss.penalty(point), loss.noise_deficit(point), loss.excess(point)
    return Outcome(loss.space.model(point), *bounds)
