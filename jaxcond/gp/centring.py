"""Where the working dtype is float32, take the offset off host data before they are rounded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcond.boundary import is_traced
from jaxcond.boundary.precision import process_dtype
from jaxcond.gp.means import Origin, PerOutput, Trend
from jaxcond.gp.model import GP, Rows
from jaxcond.kernels.base import Points
from jaxcond.kernels.nonstationary import find_outputs
from jaxcond.parameters import parameters


def centred(gp: GP, rows: Rows) -> tuple[GP, Rows, Origin | None]:
    """Return the same problem about an origin beside the data, and that origin."""
    if process_dtype() == np.float64:
        return gp, rows, None
    # A function of one point must see the points, and give the means, as they were.
    fixed = [callable(x) and not isinstance(x, PerOutput) for x in (gp.mean, gp.noise)]
    columns = gp.kernel.shiftable(rows.X.shape[1]) & (not any(fixed))
    columns[[x.column for x in (gp.mean, gp.noise) if isinstance(x, PerOutput)]] = False
    level = _offset(rows.y) * (not fixed[0])
    outputs = find_outputs(gp.kernel, np.arange(rows.X.shape[1]))
    if outputs and isinstance(gp.mean, PerOutput | Trend) and not is_traced(rows):
        numbers = np.asarray(rows.X)[:, outputs.column]
        levels = [_offset(rows.y[numbers == number]) for number in range(outputs.number)]
        level = PerOutput(np.array(levels), outputs.column)
    origin = Origin((_offset(rows.X) * columns)[None], level)
    return moved(gp, origin, -1), rows_about(origin, rows), origin


def rows_about(origin: Origin | None, rows: Rows) -> Rows:
    if origin is None:
        return rows
    return Rows(about(origin, rows.X), _add(rows.y, -_level(origin, rows.X)), rows.noise)


def about(origin: Origin | None, X: Points, sign: int = -1) -> Points:
    """Return the points as seen from the origin, or with a `sign` of one undo that."""
    return X if origin is None else _add(X, sign * _at_hand(origin.X))


def restored(origin: Origin | None, X: Points, targets: Array) -> Array:
    """Put the origin back into targets, whose last axis runs over the points `X`."""
    return targets if origin is None else _add(targets, _level(origin, X))


def moved(gp: GP, origin: Origin | None, sign: int) -> GP:
    """Add or subtract the origin in the parameters that are targets or locations."""
    if origin is None:
        return gp
    offsets = {"target": getattr(origin.y, "values", origin.y), "location": origin.X}
    leaves = (
        _add(p.value, sign * offsets[p.units]) if p.units in offsets else p.value
        for p in parameters(gp)
    )
    return jax.tree.unflatten(jax.tree.structure(gp), leaves)


def _offset(values: Array) -> Any:
    """Return the point of the data's range that is nearest zero, so no value grows by the shift."""
    if not (isinstance(values, np.ndarray) and values.dtype == np.float64 and len(values)):
        return np.zeros(values.shape[1:], np.float32)
    nearest = np.clip(0, np.fmin.reduce(values), np.fmax.reduce(values))
    return np.where(np.isfinite(nearest), nearest, 0).astype(np.float32)


def _level(origin: Origin, X: Points) -> Array:
    if not isinstance(origin.y, PerOutput):
        return _at_hand(origin.y)
    library: Any = jnp if is_traced(origin, X) else np
    numbers = library.asarray(X)[:, origin.y.column].astype(np.int32)
    return library.take(_at_hand(origin.y.values), numbers, mode="clip")


def _at_hand(offset: Array) -> Array:
    return offset if is_traced(offset) else jax.device_get(offset)


def _add(values: Any, offset: Array) -> Array:
    offset = offset[(None,) * (np.ndim(values) - offset.ndim)] if offset.ndim else offset
    if isinstance(values, jax.Array):
        return values + offset
    values = np.asarray(values)
    if not is_traced(offset):
        return values + offset
    # Host digits reach a traced sum in two parts, of which the first cancels exactly.
    rounded = values.astype(np.float32)
    return jax.lax.optimization_barrier(rounded + offset) + (values - rounded).astype(np.float32)
