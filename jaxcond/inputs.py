"""Turn data as users hold it into arrays, without losing precision."""

import datetime
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxcond.errors import is_traced
from jaxcond.padding import is_spread


def as_floats(data: Any, name: str, integers: DTypeLike = np.float64) -> Any:
    """Return a floating-point array, with NaN for gaps and Unix seconds for dates.

    Host data stays on the host, so that float64 survives when JAX's x64 mode is off.
    """
    if isinstance(data, jax.Array) and data.dtype.kind in "iu" and not is_traced(data):
        data = data if is_spread(data) else np.asarray(data)  # float32 would round large integers
    if isinstance(data, jax.Array) or (isinstance(data, list | tuple) and is_traced(data)):
        array: Any = data if isinstance(data, jax.Array) else jnp.asarray(data)
        integers = jax.dtypes.canonicalize_dtype(integers)
    else:
        array = _host_array(data, name)
    if array.dtype.kind in "biu":
        return array.astype(integers)
    if array.dtype.kind == "c":
        raise ValueError(f"`{name}` is complex. Stack its real and imaginary parts instead.")
    # No factorisation runs in half precision.
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def as_parameter(value: Any, name: str = "a parameter") -> Any:
    """Like `as_floats`, but a Python number stays one, so that it adopts the data's dtype."""
    return float(value) if type(value) in (int, float) else as_floats(value, name)


def as_points(data: Any, name: str, columns: int | None = None) -> Any:
    """Return a table with one point in each row. A vector is one column."""
    points = as_floats(data, name)
    table = points.reshape(-1, 1) if points.ndim < 2 else points
    if table.ndim != 2 or table.shape[1] != (columns or max(1, table.shape[1])):
        raise ValueError(
            f"`{name}` must have shape (n, {columns or 'd'}), one point in each row, but has shape "
            f"{points.shape}. To work on a batch of data sets, use `jax.vmap`."
        )
    return table


def as_mask(data: Any, name: str) -> Any:
    """Return a boolean array, refusing anything that could be read as indices."""
    mask: Any = (
        jnp.asarray(data) if is_traced(data) or isinstance(data, jax.Array) else np.asarray(data)
    )
    if mask.dtype == object and all(isinstance(flag, bool | np.bool_) for flag in mask.flat):
        mask = mask.astype(bool)
    if mask.dtype != bool:
        raise ValueError(
            f"`{name}` must be a boolean mask, but its dtype is {mask.dtype}. "
            "To pick coordinates by index, use `marginal`."
        )
    return mask


def column_names(data: Any) -> tuple[Any, ...] | None:
    """Return a DataFrame's column names."""
    return tuple(data.columns) if hasattr(data, "columns") else None


def as_new_points(data: Any, columns: int, names: tuple[Any, ...] | None) -> Any:
    """Convert inputs that follow others, matching a DataFrame's columns by name.

    If there are several columns, a vector is one point.
    """
    given = column_names(data)
    if names is not None and columns > 1 and hasattr(data, "iloc") and given is None:
        given = tuple(data.index) if set(names) <= set(data.index) else None  # a row, as a Series
    if names is not None and given not in (None, names):
        if not set(names) <= set(given or ()):
            raise ValueError(f"Expected the columns {names}, but got {given}.")
        data = data[list(names)]
    points = as_floats(data, "X_new")
    return as_points(points[None] if points.shape == (columns,) else points, "X_new", columns)


def promote(*trees: Any) -> Any:
    """Cast every floating-point leaf to their common dtype."""
    return cast(trees, jnp.result_type(*filter(is_float, jax.tree.leaves(trees))))


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """Cast every floating-point leaf."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def holds_dates(data: Any) -> bool:
    """Return whether an array, or any column of a DataFrame, holds dates or durations."""
    dtypes = data.dtypes if hasattr(data, "columns") else [getattr(data, "dtype", None)]
    return any(_kind(dtype) in "Mm" for dtype in dtypes)


def _kind(dtype: Any) -> str:
    return getattr(dtype, "kind", "O")


def _host_array(data: Any, name: str) -> np.ndarray:
    if hasattr(data, "columns") and any(_kind(dtype) not in "biuf" for dtype in data.dtypes):
        return np.column_stack([_host_array(data[column], f"{column}") for column in data.columns])
    kind = _kind(getattr(data, "dtype", None))
    if kind in "Mm":
        unit = "datetime64[us]" if kind == "M" else "timedelta64[us]"
        times = np.asarray(data, dtype=unit)
        return (times - np.zeros((), unit)) / np.timedelta64(1, "s")
    try:
        if np.ma.isMaskedArray(data):
            return np.ma.filled(data.astype(np.result_type(data, np.float32)), np.nan)
        array = np.asarray(data)
        if array.dtype == object and array.size and isinstance(array.flat[0], datetime.date):
            array = np.vectorize(_as_utc, ["datetime64[us]"])(array)
        if array.dtype.kind in "Mm":
            return _host_array(array, name)
        if array.dtype.kind not in "OUS":
            return array
        if hasattr(data, "isna"):
            array = np.where(data.isna(), np.nan, array)
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from error


def _as_utc(moment: Any) -> np.datetime64:
    if getattr(moment, "tzinfo", None):
        moment = moment.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(moment, "us")
