"""Round the number of rows up in eager calls, so that nearby sizes share one compilation."""

from typing import Any

import jax
import numpy as np

from jaxcond.errors import is_eager


def padded_size(count: int, smallest: int = 1) -> int:
    """Return the next size on a ladder whose steps shrink, relatively, as cubic costs take over."""
    power = 1 << max(0, count - 1).bit_length()
    step = power if count <= 64 else 64 if count <= 1024 else power // 64
    return max(smallest, -(-count // step) * step)


def padded(rows: Any, smallest: int = 1) -> Any:
    """Repeat the last row of each array. Traced, sharded and empty arrays stay as they are."""
    leaves = jax.tree.leaves(rows)
    count = len(leaves[0])
    extra = padded_size(count, smallest) - count
    if not (count and extra) or not is_eager(leaves) or any(map(is_spread, leaves)):
        return rows
    return jax.tree.map(lambda x: np.concatenate([x, np.asarray(x)[-1:].repeat(extra, 0)]), rows)


def unpadded(rows: Any, count: int) -> Any:
    """Undo `padded`. Slicing on the host compiles nothing."""

    def cut(x: Any) -> Any:
        if len(x) == count or isinstance(x, np.ndarray | jax.core.Tracer):
            return x if len(x) == count else x[:count]
        return jax.device_put(np.asarray(x)[:count])

    return jax.tree.map(cut, rows)


def is_spread(array: Any) -> bool:
    """Return whether a concrete array lies on several devices."""
    return isinstance(array, jax.Array) and len(array.sharding.device_set) > 1
