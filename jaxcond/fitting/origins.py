"""Origins for `Linear` kernels. Zero can lie so far from dates that a line through it is flat."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxcond.boundary import is_traced
from jaxcond.fitting.coordinates import free_paths, names_path
from jaxcond.fitting.scales import extent_of, learns_level, roles
from jaxcond.gp.model import GP, Rows, padded_rows
from jaxcond.kernels.nonstationary import Linear


def with_origins(gp: GP, rows: Rows, fixed: tuple[str, ...]) -> tuple[GP, tuple[str, ...]]:
    """Give an origin to each `Linear` that needs one, and return the paths of those to fit.

    Beside a fitted level, a line's best origin is the middle of the data. An origin is fitted in a
    product, where it says where the other factors vanish, and where it has to set the level.
    """
    free, fitted = set(free_paths(gp, fixed)), []
    for role in roles(gp.kernel, np.arange(rows.X.shape[1]), free):
        path = f"{role.path}.origin"
        vacant = isinstance(role.kernel, Linear) and role.kernel.origin is None
        if not vacant or any(names_path(name, path) for name in fixed):
            continue
        is_fitted = role.is_factor or not learns_level(gp, free)
        X, y, _ = padded_rows(rows)
        origin = _first_origin(X[:, role.columns], y)
        if not (is_traced(origin) or np.any(origin)):  # the model can keep its leaves
            continue
        gp = eqx.tree_at(
            functools.partial(_node, role.path), gp, role.kernel.replace(origin=origin)
        )
        fitted += [path] * is_fitted
    return gp, tuple(fitted)


@jax.jit
def _first_origin(X: Array, y: Array) -> Array:
    """Return the middle of each column that lies far from zero, and zero for the others."""
    middle, deviation, is_far = extent_of(X, y)
    # A traced fit returns float32, which must not move the origin from under the fitted mean.
    rounded = lax.reduce_precision(middle, exponent_bits=8, mantissa_bits=23)
    middle = jnp.nan_to_num(jnp.where(abs(rounded - middle) <= deviation, rounded, middle))
    return jnp.where(is_far, middle, 0)


def _node(path: str, node: Any) -> Any:
    for step in path.split("."):
        node = node[int(step)] if step.isdigit() else getattr(node, step)
    return node
