"""Turn data as users hold it into arrays, without losing precision."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxcond.boundary.precision import widest
from jaxcond.boundary.status import is_eager, is_traced
from jaxcond.boundary.tables import Table, check_same_rows, common_kind, read_table
from jaxcond.boundary.views import unseen


def is_plain(data: Any) -> bool:
    """Return whether the data are an array of numbers already."""
    return isinstance(data, jax.Array) or (type(data) is np.ndarray and data.dtype.kind in "biuf")


def read(data: Any, name: str, order: Sequence[int] | None = None) -> Table:
    """Like `read_table`, for JAX's arrays too, and for a dict of columns.

    Host data stay on the host, so that float64 survives when JAX's x64 mode is off.
    """
    if is_plain(data):
        return Table(data)
    if isinstance(data, list | tuple) and is_traced(data):
        return Table(jnp.asarray(data))
    if not isinstance(data, Mapping):
        return read_table(data, name, order)
    items = list(data.items())
    chosen = {str(key): x for key, x in (items if order is None else map(items.__getitem__, order))}
    check_same_rows(**chosen)
    columns = {key: read(column, key) for key, column in chosen.items()}
    arrays = [column.values for column in columns.values()]
    library: Any = jnp if any(isinstance(x, jax.Array) for x in arrays) else np
    values = library.stack(library.broadcast_arrays(*arrays), -1) if arrays else np.zeros(0)
    return Table(values, tuple(common_kind(column.kinds, key) for key, column in columns.items()))


def as_floats(data: Any, name: str, integers: DTypeLike = np.float64) -> Array:
    """Return a floating-point array, with NaN for gaps and Unix seconds for dates."""
    array = read(data, name).values
    if array.dtype.kind in "biu":
        on_device = isinstance(array, jax.Array)
        return array.astype(jax.dtypes.canonicalize_dtype(integers) if on_device else integers)
    if array.dtype.kind == "c":
        raise ValueError(f"`{name}` is complex. Stack its real and imaginary parts instead.")
    # No factorisation runs in half precision.
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def as_owned(data: Any, name: str, integers: DTypeLike = np.float64) -> Array:
    """Like `as_floats`, for an array that is kept: the caller may go on to change theirs."""
    return owned(as_floats(data, name, integers))


def owned(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array


def as_data(data: Any, name: str, integers: DTypeLike = np.float64) -> Array:
    """Like `as_floats`, for a core's argument: integers on the device keep their digits too."""
    if isinstance(data, jax.Array) and data.dtype.kind in "iu":
        # Where the device cannot hold their digits, the host can.
        data = np.asarray(data) if widest() == np.float32 and is_eager(data) else unseen(data)
        with jax.enable_x64(widest() == np.float64):
            return as_floats(data, name, integers)
    return as_floats(data, name, integers)


def as_parameter(value: Any, name: str = "a parameter", integers: DTypeLike = np.float64) -> Any:
    """Like `as_owned`, but a Python number stays one, so that it adopts the data's dtype."""
    if isinstance(value, Mapping):
        raise TypeError(f"`{name}` must be a number or an array. Only lengths go by column name.")
    return float(value) if type(value) in (int, float) else as_owned(value, name, integers)


def as_points(data: Any, name: str, columns: int | None = None) -> Float[Array, "n d"]:
    """Return a table with one point in each row. A vector is one column."""
    points = as_data(data, name)
    table = points.reshape(-1, 1) if points.ndim < 2 else points
    if table.ndim != 2 or table.shape[1] != (columns or max(1, table.shape[1])):
        raise ValueError(
            f"`{name}` must have shape (n, {columns or 'd'}), one point in each row, but has shape "
            f"{points.shape}. To work on a batch of data sets, use `jax.vmap`."
        )
    return table


def as_mask(data: Any, name: str) -> Bool[Array, "..."]:
    """Return a boolean array, refusing anything that could be read as indices."""
    mask = read(data, name).values
    if mask.dtype != bool:
        raise ValueError(
            f"`{name}` must be a boolean mask, but its dtype is {mask.dtype}. "
            "To pick coordinates by index, use `marginal`."
        )
    return mask
