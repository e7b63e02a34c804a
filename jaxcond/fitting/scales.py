"""Typical values of a model's parameters, in the units of its data."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcond.gp.means import PerOutput, Trend, at_points
from jaxcond.gp.model import GP, Rows
from jaxcond.kernels.base import Kernel, Product, Sum
from jaxcond.kernels.nonstationary import Coregional, find_outputs
from jaxcond.parameters import Parameter, parameters


class Role(NamedTuple):
    """What a kernel's part sees, and which part of the targets' variance it carries."""

    path: str
    kernel: Kernel
    columns: np.ndarray
    share: float | None  # none for a factor whose variance should stay near one


def roles(
    kernel: Kernel,
    columns: np.ndarray,
    free: set[str],
    path: str = "kernel",
    share: float | None = 1,
) -> Iterator[Role]:
    """Describe each kernel that is not a sum or a product. `free` holds the fitted paths."""
    columns = kernel.columns(columns)
    if not isinstance(kernel, Sum | Product):
        yield Role(path, kernel, columns, share)
        return
    paths = [f"{path}.parts.{number}" for number in range(len(kernel.parts))]

    def claim(number: int) -> tuple[bool, bool]:
        variances = [p for p in parameters(kernel.parts[number]) if p.units == "variance"]
        fitted = [p for p in variances if f"{paths[number]}.{p.path}" in free]
        return any(isinstance(p.owner, Coregional) for p in fitted), bool(fitted)

    carrier = max(range(len(paths)), key=claim)
    for number, part in enumerate(kernel.parts):
        own = share if number == carrier else None
        own = share and share / len(paths) if isinstance(kernel, Sum) else own
        yield from roles(part, columns, free, paths[number], own)


def role_of(parameter: Parameter, found: list[Role]) -> Role | None:
    return next((role for role in found if parameter.path.startswith(f"{role.path}.")), None)


def typical_values(gp: GP, rows: Rows, free: set[str]) -> list[tuple[Any, Any]]:
    """Return each leaf's typical value, and the size of a typical change if it is not positive."""
    present = ~jnp.isnan(rows.y)
    outputs = find_outputs(gp.kernel, np.arange(rows.X.shape[1]))
    column, count = outputs or (0, 1)
    member = rows.X[:, column, None] == jnp.arange(count, dtype=rows.X.dtype)[None]
    groups = present[:, None] & (member | (not outputs))
    level = _average(rows.y[:, None], groups)
    unknown = isinstance(gp.mean, Trend) or any(path.startswith("mean") for path in free)
    centre = level[None] if unknown else at_points(gp.mean, rows.X)[:, None]
    variance = _average((rows.y[:, None] - centre) ** 2, groups)
    # Constant targets have no variance but rounding, so their level sets the scale.
    rounding = (100 * jnp.finfo(level.dtype).eps * level) ** 2
    variance = jnp.where(variance > rounding, variance, jnp.where(level != 0, level**2, 1))
    middle = _average(rows.X, present[:, None])
    spread = _average((rows.X - middle[None]) ** 2, present[:, None])
    spread = jnp.where(jnp.ptp(rows.X, 0) > 0, spread, 0)
    found = list(roles(gp.kernel, np.arange(rows.X.shape[1]), free))

    def typical(parameter: Parameter) -> tuple[Any, Any]:
        value, role = parameter.value, role_of(parameter, found)
        own = slice(None) if isinstance(parameter.owner, PerOutput) and len(value) == count else 0
        if parameter.path not in free:
            return value, 1
        if parameter.units == "target":
            return level[own], jnp.sqrt(variance[own])
        if parameter.units == "location":
            return value, jnp.sqrt(jnp.where(spread > 0, spread, 1))[None]
        if parameter.units == "variance" and role is None:
            return variance[own], 1
        if role is None or parameter.units is None:
            return value, 1 if parameter.positive else jnp.maximum(1, abs(value))
        if parameter.units == "input":
            squares = spread[role.columns]
            squares = squares * len(squares) if value.shape == squares.shape else squares.sum()
            return jnp.where(squares > 0, jnp.sqrt(squares), value), 1
        target = (
            present
            if role.share is None
            else role.share * jnp.where(groups, variance[None], 0).sum(1)
        )
        return _variance_for(target, parameter, role, rows.X, present), 1

    return [typical(parameter) for parameter in parameters(gp)]


def _average(values: Array, weights: Bool[Array, "n #k"]) -> Array:
    count = jnp.maximum(weights.sum(0), 1).astype(values.dtype)
    return jnp.where(weights, values, 0).sum(0) / count


def _variance_for(
    target: Float[Array, " n"], parameter: Parameter, role: Role, X: Array, present: Array
) -> Array:
    """Return the parameter's value at which the kernel's variance is about `target`."""
    index = [f"{role.path}.{p.path}" for p in parameters(role.kernel)].index(parameter.path)

    def variances(value: Array) -> Array:
        kernel = eqx.tree_at(lambda k: jax.tree.leaves(k)[index], role.kernel, value.reshape(shape))
        return jax.vmap(lambda x: jnp.reshape(kernel.evaluate(x, x), ()))(X[:, role.columns])

    shape = parameter.value.shape
    slopes = jax.jacfwd(variances)(jnp.ones_like(parameter.value).ravel())
    active = present[:, None] & (slopes > 0)
    shares = target.astype(X.dtype) / jnp.maximum(active.sum(1), 1).astype(X.dtype)
    value = (_average(shares[:, None], active) / _average(slopes, active)).reshape(shape)
    return jnp.where(value > 0, value, parameter.value)
