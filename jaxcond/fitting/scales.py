"""Typical values of a model's parameters, in the units of its data."""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

from jaxcond.fitting.probe import measure
from jaxcond.gp.means import PerOutput, Trend, at_points, average
from jaxcond.gp.model import GP, Rows
from jaxcond.kernels.base import Kernel, Points, Product, Sum
from jaxcond.kernels.nonstationary import Coregional, find_outputs
from jaxcond.linalg.tolerances import power_of_two
from jaxcond.parameters import Parameter, parameters

# Zero is far from a column beyond this many standard deviations: further than the column is wide.
FAR = 5
# A longer vector of undeclared units keeps those that it came in, as each entry costs a trial.
MAX_MEASURED = 128


class Role(NamedTuple):
    """What a kernel's part sees, and which part of the targets' variance it carries."""

    path: str
    kernel: Kernel
    columns: np.ndarray
    share: float | None  # none for a factor whose variance should stay near one
    is_factor: bool  # whether it lies inside a product


def roles(
    kernel: Kernel,
    columns: np.ndarray,
    free: set[str],
    path: str = "kernel",
    share: float | None = 1,
    is_factor: bool = False,
) -> Iterator[Role]:
    """Describe each kernel that is not a sum or a product. `free` holds the fitted paths."""
    columns = kernel.columns(columns)
    if not isinstance(kernel, Sum | Product):
        yield Role(path, kernel, columns, share, is_factor)
        return
    paths = [f"{path}.parts.{number}" for number in range(len(kernel.parts))]

    # In a product, one factor carries the variance: a fitted `Coregional`, or else any fitted one.
    def claim(number: int) -> tuple[bool, bool]:
        variances = [p for p in parameters(kernel.parts[number]) if p.units == "variance"]
        fitted = [p for p in variances if f"{paths[number]}.{p.path}" in free]
        return any(isinstance(p.owner, Coregional) for p in fitted), bool(fitted)

    carrier = max(range(len(paths)), key=claim)
    for number, part in enumerate(kernel.parts):
        own = share if number == carrier else None
        own = share and share / len(paths) if isinstance(kernel, Sum) else own
        yield from roles(
            part, columns, free, paths[number], own, is_factor or isinstance(kernel, Product)
        )


def role_of(parameter: Parameter, found: list[Role]) -> Role | None:
    return next((role for role in found if parameter.path.startswith(f"{role.path}.")), None)


class Typical(NamedTuple):
    """Where a leaf's coordinates have their zero, and what they measure."""

    value: ArrayLike
    unit: ArrayLike  # a typical change in the value, or in its logarithm; zero holds it still
    logarithmic: ArrayLike
    is_length: ArrayLike  # whether its coordinate is the logarithm of a length
    is_variance: ArrayLike  # or of a variance

    @staticmethod
    def declared(parameter: Parameter, value: ArrayLike, unit: ArrayLike = 1) -> "Typical":
        kinds = (parameter.positive and parameter.units == x for x in ("input", "variance"))
        return Typical(value, unit, parameter.positive, *kinds)


class Targets(NamedTuple):
    """The level and the variance of each output."""

    level: Float[Array, " outputs"]
    variance: Float[Array, " outputs"]
    by_row: Float[Array, " n"]  # the variance of each row's output, or zero in a gap


def targets_of(gp: GP, rows: Rows, free: Collection[str]) -> Targets:
    outputs = find_outputs(gp.kernel, np.arange(rows.X.shape[1]))
    column, count = outputs or (0, 1)
    member = rows.X[:, column, None] == jnp.arange(count, dtype=rows.X.dtype)[None]
    groups = ~jnp.isnan(rows.y)[:, None] & (member | (not outputs))
    level = average(rows.y[:, None], groups)
    unknown = isinstance(gp.mean, Trend) or any(path.startswith("mean") for path in free)
    centre = level[None] if unknown else at_points(gp.mean, rows.X)[:, None]
    variance = average((rows.y[:, None] - centre) ** 2, groups)
    # Constant targets have no variance but rounding, so their level sets the scale.
    rounding = (100 * jnp.finfo(level.dtype).eps * level) ** 2
    variance = jnp.where(variance > rounding, variance, jnp.where(level != 0, level**2, 1))
    return Targets(level, variance, jnp.where(groups, variance[None], 0).sum(1))


def extent_of(X: Points, y: Float[Array, " n"]) -> tuple[Array, Array, Array]:
    """Return each column's mean and standard deviation, and whether it lies far from zero."""
    present = ~jnp.isnan(y)[:, None]
    middle = average(X, present)
    unit = power_of_two(jnp.ptp(X, 0))  # in which a sum of squares cannot overflow
    deviation = unit * jnp.sqrt(average(((X - middle[None]) / unit[None]) ** 2, present))
    deviation = jnp.where(jnp.ptp(X, 0) > 0, deviation, 0)
    return middle, deviation, (deviation > 0) & (abs(middle) > FAR * deviation)


def learns_level(gp: GP, free: Collection[str]) -> bool:
    """Return whether the mean is sure to take up a constant that is added to the targets."""
    levels = (p.path for p in parameters(gp) if p.units == "target")
    return isinstance(gp.mean, Trend) or any(path in free for path in levels)


def typical_values(gp: GP, rows: Rows, free: set[str]) -> dict[str, Typical]:
    """Return what is typical of each leaf in `free`."""
    present, (level, variance, by_row) = ~jnp.isnan(rows.y), targets_of(gp, rows, free)
    middle, deviation, is_far = extent_of(rows.X, rows.y)
    found, has_level = (
        list(roles(gp.kernel, np.arange(rows.X.shape[1]), free)),
        learns_level(gp, free),
    )

    def target(role: Role) -> Array:
        return (present if role.share is None else role.share * by_row).astype(rows.X.dtype)

    def typical(parameter: Parameter) -> Typical:
        value, role = parameter.value, role_of(parameter, found)
        declared = functools.partial(Typical.declared, parameter)
        each = isinstance(parameter.owner, PerOutput) and len(value) == len(level)
        own = slice(None) if each else 0
        if parameter.units == "target":
            return declared(level[own], jnp.sqrt(variance[own]))
        if parameter.units == "location":
            return declared(value, jnp.where(deviation > 0, deviation, 1)[None])
        if parameter.units == "variance" and role is None:
            return declared(variance[own])
        if role is None or parameter.units in (None, "shape") or parameter.owner is not role.kernel:
            unit = 1 if parameter.positive else jnp.maximum(1, abs(value))
            return Typical(value, unit, parameter.positive, False, False)
        if parameter.units == "origin":
            # Beside a given mean, a zero near the data is where the caller wants the line to pass.
            moves = ((has_level | is_far) & (deviation > 0))[role.columns]
            centre = jnp.where(moves, middle[role.columns], value)
            return declared(centre, jnp.where(moves, deviation[role.columns], 0))
        if parameter.units == "input":
            squares = deviation[role.columns] ** 2
            squares = squares * len(squares) if value.shape == squares.shape else squares.sum()
            return declared(jnp.where(squares > 0, jnp.sqrt(squares), value))
        shifts_freely = has_level and not role.is_factor
        return declared(
            _variance_for(target(role), parameter, role, rows.X, present, shifts_freely)
        )

    fitted = [parameter for parameter in parameters(gp) if parameter.path in free]
    typicals = {parameter.path: typical(parameter) for parameter in fitted}
    for role in found:
        if tried := _worth_trying([p for p in fitted if role_of(p, found) is role], role):
            wanted = average(target(role), present)
            typicals |= _measured(role, tried, typicals, rows.X, present, wanted)
    return typicals


def _worth_trying(own: list[Parameter], role: Role) -> list[Parameter]:
    """Return the parameters to measure, if any has no units or belongs to an inner kernel.

    A matrix, or a vector outside a kernel, is taken for a network's weights.
    """
    tried = [
        p
        for p in own
        if p.units in (None, "input", "variance")
        and np.ndim(p.value) <= isinstance(p.owner, Kernel)
        and np.size(p.value) <= MAX_MEASURED
    ]
    return tried if any(p.units is None or p.owner is not role.kernel for p in tried) else []


def _measured(
    role: Role,
    tried: list[Parameter],
    otherwise: dict[str, Typical],
    X: Points,
    present: Array,
    variance: Array,
) -> dict[str, Typical]:
    given, unravel = ravel_pytree([p.value for p in tried])
    paths = [p.path for p in tried]

    def kernel(values: Array) -> Kernel:
        return _with_leaves(role, dict(zip(paths, unravel(values), strict=True)))

    entries = [p for p in tried for _ in range(np.size(p.value))]
    scales = measure(kernel, given, entries, X[:, role.columns], present, variance)
    unit = 1 / jnp.where(scales.power != 0, scales.power, 1)
    measured = Typical(scales.value, unit, scales.logarithmic, scales.is_length, scales.is_variance)
    typicals, start = {}, 0
    for p in tried:
        own, start = slice(start, start + np.size(p.value)), start + np.size(p.value)
        lawful = scales.power[own] != 0
        fields = (
            jnp.where(lawful, jnp.asarray(new)[own], jnp.ravel(old)).reshape(np.shape(p.value))
            for new, old in zip(measured, otherwise[p.path], strict=True)
        )
        typicals[p.path] = Typical(*fields)
    return typicals


def _with_leaves(role: Role, values: dict[str, Array]) -> Kernel:
    """Return the role's kernel, as one of just its own columns, with other values at some paths."""
    leaves = [values.get(f"{role.path}.{p.path}", p.value) for p in parameters(role.kernel)]
    return jax.tree.unflatten(jax.tree.structure(role.kernel), leaves).replace(dims=None)


def _variance_for(
    target: Float[Array, " n"],
    parameter: Parameter,
    role: Role,
    X: Points,
    present: Array,
    shifts_freely: bool,
) -> Array:
    """Return the parameter's value at which the kernel's variance is about `target`."""

    def variances(value: Array) -> Array:
        kernel = _with_leaves(role, {parameter.path: value.reshape(shape)})
        return (kernel.variation if shifts_freely else kernel.diagonal)(X[:, role.columns])

    shape = parameter.value.shape
    slopes = jax.jacfwd(variances)(jnp.ones_like(parameter.value).ravel())
    active = present[:, None] & (slopes > 0)
    shares = target / jnp.maximum(active.sum(1), 1).astype(X.dtype)
    value = (average(shares[:, None], active) / average(slopes, active)).reshape(shape)
    return jnp.where(value > 0, value, parameter.value)
