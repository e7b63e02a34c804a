"""Branch on a whole batch, even under `jax.vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool


@custom_vmap
def largest(values: Array) -> Array:
    """Return the largest integer or flag, over mapped axes too.

    Branching on it keeps `lax.cond` a real branch under `jax.vmap`, which would otherwise run
    every branch for every member.
    """
    return jnp.max(values, initial=values.dtype.type(0))


largest.def_vmap(lambda size, batched, values: (largest(values), False))


def nan_where(bad: Bool[Array, "*batch"], value: Array, core_ndim: int = 0) -> Array:
    """Turn the bad batch members into NaN. Multiplying makes their gradients NaN too."""
    # The extra axis is for `jax.vmap`, which cannot map a scalar `where` over explicit mesh axes.
    factor = jnp.where(jnp.expand_dims(bad, -1), jnp.nan, 1).astype(value.dtype)
    factor = factor.reshape(factor.shape[:-1] + (1,) * core_ndim)
    return jnp.multiply(*jnp.broadcast_arrays(value, factor))


def select_members(flags: Array, chosen: Any, others: Any) -> Any:
    """Choose between two pytrees by flags that cover their leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(lax.expand_dims(flags, tuple(range(flags.ndim, b.ndim))), a, b)

    return jax.tree.map(choose, chosen, others)
