"""Round the number of rows up in eager calls, so that nearby sizes share one compilation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcond.boundary.sealed import Seal, sealed
from jaxcond.boundary.status import is_eager
from jaxcond.boundary.views import unseen

# How many sizes there are to each doubling of a large count, by how the cost grows with it.
LINEAR_RUNGS, CUBIC_RUNGS = 8, 32


def on_ladder(count: int, rungs: int) -> int:
    """Round up to the next of `rungs` evenly spaced sizes between two powers of two."""
    step = max(1, (1 << max(0, count - 1).bit_length()) // (2 * rungs))
    return -(-count // step) * step


def padded_size(count: int, smallest: int = 1, rungs: int = CUBIC_RUNGS) -> int:
    """Return the next size on a ladder whose steps shrink, relatively, as the cost takes over."""
    return max(smallest, on_ladder(count, min(rungs, on_ladder(count, 1) // 128) or 1))


def padded[T](
    rows: T, smallest: int = 1, blank: Array | None = None, rungs: int = LINEAR_RUNGS
) -> T:
    """Repeat the last row of each array, but add NaN, or False, to the one that is `blank`.

    Traced, sharded and empty arrays stay as they are.
    """
    leaves = jax.tree.leaves(rows)
    count = len(leaves[0])
    extra = padded_size(count, smallest, rungs) - count
    if not (count and extra) or not is_eager(leaves) or any(map(is_spread, leaves)):
        return rows

    def pad(is_blank: bool, xp: Any, x: Array) -> Array:
        last = xp.full_like(x[-1:], x.dtype != bool and np.nan) if is_blank else x[-1:]
        return xp.concatenate([x, last.repeat(extra, 0)])

    return jax.tree.map(lambda x: rearranged(functools.partial(pad, x is blank), x), rows)


def unpadded[T](rows: T, *counts: int) -> T:
    """Undo `padded`, along the leading axes."""

    def cut(x: Array) -> Array:
        whole = x.shape[: len(counts)] == counts
        return x if whole else rearranged(lambda _, x: x[tuple(map(slice, counts))], x)

    return jax.tree.map(cut, rows)


def picked(array: Array, positions: Any, axis: int = -1) -> Array:
    """Return the entries at some positions along an axis."""
    positions = np.array(positions) if isinstance(positions, list) else positions
    return rearranged(lambda xp, x, at: xp.take(x, at, axis, mode="clip"), array, positions)


def rearranged(function: Callable[..., Array], *arrays: Array, near: Array | None = None) -> Array:
    """Return `function(xp, *arrays)` unrounded, on the device of the arrays, or else of `near`.

    `xp` is NumPy wherever the arrays lie in the host's memory, since that compiles nothing for a
    new shape. Otherwise it is `jax.numpy`.
    """
    placed = [x for x in (*arrays, near) if isinstance(x, jax.Array)]
    if not placed:
        return function(np, *arrays)
    if not is_eager(placed) or any(map(_is_remote, arrays)):
        seal = Seal(x64=True, lasting=True)
        return sealed(seal, functools.partial(function, jnp), *map(unseen, arrays))
    home = next((x.sharding for x in placed if x.committed and not is_spread(x)), None)
    with jax.enable_x64(True):
        return jax.device_put(function(np, *map(np.asarray, arrays)), home)


def is_spread(array: object) -> bool:
    """Return whether a concrete array lies on several devices."""
    return isinstance(array, jax.Array) and len(array.sharding.device_set) > 1


def _is_remote(array: object) -> bool:
    return isinstance(array, jax.Array) and (
        is_spread(array) or next(iter(array.devices())).platform != "cpu"
    )
