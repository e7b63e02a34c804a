"""Branch on a whole batch, even under `jax.vmap`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array


@custom_vmap
def largest(values: Array) -> Array:
    """Return the largest integer or flag, over mapped axes too.

    Branching on it keeps `lax.cond` a real branch under `jax.vmap`, which would otherwise run
    every branch for every member.
    """
    return jnp.max(values, initial=values.dtype.type(0))


largest.def_vmap(lambda size, batched, values: (largest(values), False))


def select_members(flags: Array, chosen: Any, others: Any) -> Any:
    """Choose between two pytrees by flags that cover their leading axes."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(lax.expand_dims(flags, tuple(range(flags.ndim, b.ndim))), a, b)

    return jax.tree.map(choose, chosen, others)
