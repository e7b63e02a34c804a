"""Turn data as users hold it into arrays, without losing precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxcond.errors import is_traced


def as_floats(data: Any, name: str, integers: DTypeLike = np.float64) -> Any:
    """Return a floating-point array, with NaN for gaps and Unix seconds for dates.

    Host data stays on the host, so that float64 survives when JAX's x64 mode is off.
    """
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


def as_mask(data: Any, name: str) -> Any:
    """Return a boolean array, refusing anything that could be read as indices."""
    mask = jnp.asarray(data) if is_traced(data) or isinstance(data, jax.Array) else np.asarray(data)
    if mask.dtype == object and all(isinstance(flag, bool | np.bool_) for flag in mask.flat):
        mask = mask.astype(bool)
    if mask.dtype != bool:
        raise ValueError(
            f"`{name}` must be a boolean mask, but its dtype is {mask.dtype}. "
            "To pick coordinates by index, use `marginal`."
        )
    return mask


def promote(*trees: Any) -> Any:
    """Cast every floating-point leaf to their common dtype."""

    def is_float(leaf: Any) -> bool:
        return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)

    dtype = jnp.result_type(*filter(is_float, jax.tree.leaves(trees)))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, trees)


def _host_array(data: Any, name: str) -> np.ndarray:
    if hasattr(data, "columns") and any(dtype.kind not in "biuf" for dtype in data.dtypes):
        return np.column_stack([_host_array(data[column], f"{column}") for column in data.columns])
    kind = getattr(getattr(data, "dtype", None), "kind", None)
    if kind in ("M", "m"):
        unit = "datetime64[us]" if kind == "M" else "timedelta64[us]"
        times = np.asarray(data, dtype=unit)
        return (times - np.zeros((), unit)) / np.timedelta64(1, "s")
    try:
        if np.ma.isMaskedArray(data):
            return np.ma.filled(data.astype(np.result_type(data, np.float32)), np.nan)
        array = np.asarray(data)
        if array.dtype.kind not in "OUS":
            return array
        if hasattr(data, "isna"):
            array = np.where(data.isna(), np.nan, array)
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from error
