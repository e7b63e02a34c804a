"""Compute in float64 on host data, even when JAX's x64 mode is off."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcond.errors import is_eager, is_traced


def in_precision(function: Callable[..., Any], *args: Any, like: Any, keep: bool = True) -> Any:
    """Call `function`, in float64 if `like` holds float64 data and there is no trace.

    Args:
        function: What to call.
        *args: Its arguments.
        like: The data, as `inputs` converts it.
        keep: Return float64 results as NumPy arrays, which JAX will not truncate. Otherwise they
            take JAX's default dtype.
    """
    if jax.enable_x64.value or jax.default_backend() == "tpu":
        return function(*args)
    wide = any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(like))
    if not (wide and is_eager(args)):
        return function(*args)
    with jax.enable_x64(True):
        results = jax.tree.map(_to_host, function(*args))
    return results if keep else jax.tree.map(jnp.asarray, results)


def _to_host(leaf: Any) -> Any:
    return np.asarray(leaf)[()] if isinstance(leaf, jax.Array) and not is_traced(leaf) else leaf
