"""Show JAX each NumPy array as a new object.

JAX remembers its conversion of an array by identity, whether x64 is on or not. An array that both
a float64 core and the caller's float32 program use would get the wrong dtype in one of them.
"""

import functools
import types
from typing import Any

import jax
import numpy as np

_ROUNDED = np.float32, np.int32


def unseen(value: Any) -> Any:
    """Call this before turning x64 on. Outside `jit`, a tracer may hide an unrounded array."""
    if isinstance(value, jax.core.Tracer) and value.dtype in _ROUNDED and not jax.enable_x64.value:
        return value.copy()
    return value.view() if isinstance(value, np.ndarray) else value


def with_unseen_arrays(function: Any) -> Any:
    """Return a user's callable with views in place of the NumPy arrays that it names."""
    if isinstance(call := type(function).__call__, types.FunctionType):
        return functools.partial(with_unseen_arrays(call), function)
    if not isinstance(function, types.FunctionType):
        return function
    cells = [
        types.CellType(cell.cell_contents.view()) if _holds_array(cell) else cell
        for cell in function.__closure__ or ()
    ]
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    views = {name: x.view() for name, x in named.items() if isinstance(x, np.ndarray)}
    scope = function.__globals__ | views if views else function.__globals__
    defaults = tuple(map(unseen, function.__defaults__ or ()))
    copy = types.FunctionType(function.__code__, scope, None, defaults, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _holds_array(cell: types.CellType) -> bool:
    return cell != types.CellType() and isinstance(cell.cell_contents, np.ndarray)
