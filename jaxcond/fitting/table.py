"""A table with gaps, held in chunks and standardised as it is read."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcond.linalg.sharding import Shards, sum_shards
from jaxcond.linalg.tuning import block_rows
from jaxcond.padding import is_spread, padded_size


class Table:
    """Chunks of one size, so that tables of any length share compiled code.

    Attributes:
        counts: The number of values in each column.
        centre: Their mean.
        scale: Their standard deviation. A constant column has zero, and is read as missing.
    """

    def __init__(self, table: Any, names: Any) -> None:
        self.chunks: list[Any] = [table] if is_spread(table) else _chunks(np.asarray(table))
        counts, sums, low, high = np.stack([_summary(chunk) for chunk in self.chunks], 1)
        self.counts, low, high = counts.sum(0), low.min(0), high.max(0)
        faults = {"has no values": self.counts == 0, "holds infinity": np.isinf(high - low)}
        for cause, bad in faults.items():
            if bad.any():
                column = (names or range(len(bad)))[bad.argmax()]
                raise ValueError(f"Column {column!r} {cause}. Drop it or mend it.")
        self.centre = np.where(high > low, sums.sum(0) / self.counts, low)
        self.scale = high - low  # a first scale, in which squares cannot overflow
        self.scale = self.scale * np.sqrt(self.total(_squares) / self.counts)

    def total(self, function: Callable[..., Any], *args: Any) -> Any:
        """Add up `function(standardised rows, *args)` over the chunks."""
        parts = (_apply(function, chunk, self.centre, self.scale, *args) for chunk in self.chunks)
        add = functools.partial(jax.tree.map, np.add)
        return functools.reduce(add, map(jax.device_get, parts))

    def log_jacobian(self) -> float:
        """Return what standardising adds to the log-likelihood."""
        return self.counts @ np.log(np.where(self.scale > 0, self.scale, 1))


def _chunks(table: np.ndarray) -> list[Array]:
    """Cut the table into chunks on the device, and fill the last one up with empty rows."""
    size = min(padded_size(len(table), 32), block_rows(table.shape[1], at_least=64))
    *full, last = (table[start : start + size] for start in range(0, len(table), size))
    last = np.pad(last, [(0, size - len(last)), (0, 0)], constant_values=np.nan)
    return jax.device_put([*full, last])


@jax.jit
def _summary(rows: Array) -> Array:
    seen = ~jnp.isnan(rows)
    low, high = jnp.where(seen, rows, jnp.inf).min(0), jnp.where(seen, rows, -jnp.inf).max(0)
    return jnp.stack([seen.sum(0).astype(rows.dtype), jnp.nansum(rows, 0), low, high])


@functools.partial(jax.jit, static_argnums=0)
def _apply(
    function: Callable[..., Any], rows: Array, centre: Array, scale: Array, *args: Any
) -> Any:
    def on_shard(shards: Shards, shared: Any, rows: Array) -> Any:
        centre, scale, args = shared
        return function((rows - centre[None]) / scale[None], *args)

    return sum_shards(on_shard, (centre, scale, args), rows)


def _squares(rows: Array) -> Array:
    return jnp.nansum(rows**2, 0)
