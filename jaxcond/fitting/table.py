"""A table with gaps, held in chunks and standardised as it is read."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcond.boundary.labels import brief
from jaxcond.boundary.padding import is_spread, padded_size, rearranged
from jaxcond.boundary.precision import cast
from jaxcond.linalg.products import gram_of
from jaxcond.linalg.sharding import Shards, sum_shards
from jaxcond.linalg.tuning import Block


class Table:
    """Chunks of one size, so that tables of any length share compiled code.

    Attributes:
        dtype: Of the chunks. A wider table is centred and scaled before it is rounded to this.
        counts: The number of values in each column.
        centre: Their mean.
        scale: Their standard deviation, which is zero in a constant column.
        linked: The columns whose correlations are fitted. The others are read as missing.
        chosen: The rows of each chunk that are read.
        steps: Counts the steps of all the fits to this table and its parts.
    """

    def __init__(self, table: Any, names: Any, dtype: np.dtype) -> None:
        self.dtype, self.steps = dtype, itertools.count(1)
        self.names = names or range(table.shape[1])
        origin, unit = np.zeros((), dtype), np.ones((), dtype)
        if isinstance(table, np.ndarray) and table.dtype > dtype:
            origin, unit = _frame(table)
            table = (table - origin) / unit
        table = cast(table, dtype)
        self.chunks: list[Any] = [table] if is_spread(table) else _chunks(table)
        counts, sums, low, high = np.stack([_summary(chunk) for chunk in self.chunks], 1)
        self.counts, low, high = counts.sum(0), low.min(0), high.max(0)
        faults = {"has no values": self.counts == 0, "holds infinity": np.isinf(high - low)}
        for cause, bad in faults.items():
            if bad.any():
                column = self.names[bad.argmax()]
                raise ValueError(f"Column {column!r} {cause}. Drop it or mend it.")
        self.linked, self.chosen = high > low, np.ones(len(self.chunks[0]), bool)
        # These two are in the units of the chunks, which differ from the table's if it was rounded.
        self._centre = np.where(self.linked, sums.sum(0) / self.counts, low)
        self._scale = high - low  # a first scale, in which squares cannot overflow
        self._scale = self._scale * np.sqrt(self.total(_squares) / self.counts)
        self.centre, self.scale = origin + unit * self._centre, unit * self._scale

    def total(self, function: Callable[..., Any], *args: Any) -> Any:
        """Add up `function(standardised rows, *args)` over the chunks."""
        reading = self.chosen, self._centre, np.where(self.linked, self._scale, np.nan)
        parts = (_apply(function, chunk, *reading, *args) for chunk in self.chunks)
        add = functools.partial(jax.tree.map, np.add)
        return functools.reduce(add, map(jax.device_get, parts))

    def part(self, rows: Any = True, columns: Any = True) -> "Table":
        """Return a view that reads only these rows of each chunk and these columns, both masks."""
        part = copy.copy(self)
        part.chosen, part.linked = self.chosen & rows, self.linked & columns
        vars(part).pop("rows", None)
        if not part.chosen.all():
            part.counts = part.total(_counts)
        return part

    @functools.cached_property
    def rows(self) -> int:
        """The number of rows that hold a value of a linked column."""
        return int(self.total(_rows_with, self.linked, 1))

    def rows_with(self, columns: np.ndarray) -> int:
        """Count the rows that hold every one of the columns in a mask."""
        return int(self.total(_rows_with, columns, int(columns.sum())))

    def pair_counts(self) -> np.ndarray:
        """Count the rows that hold each pair of columns. Unlinked ones are never short of rows."""
        return np.where(self.linked & self.linked[:, None], self.total(_pair_counts), np.inf)

    def named(self, columns: np.ndarray) -> str:
        """List the columns in a mask, for a message."""
        return brief([self.names[column] for column in np.flatnonzero(columns)])

    def log_jacobian(self) -> float:
        """Return what standardising adds to the log-likelihood."""
        return self.counts @ np.log(np.where(self.scale > 0, self.scale, 1))


def _frame(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the middle and the width of each column, in which rounding keeps most digits."""
    low, high = np.fmin.reduce(table), np.fmax.reduce(table)
    low, high = (np.where(np.isfinite(x), x, 0) for x in (low, high))
    return (low + high) / 2, np.where(high > low, high - low, 1)


def _chunks(table: Any) -> list[Array]:
    """Cut the table into chunks on the device, and fill the last one up with empty rows."""
    block = Block(table.shape[1], table.dtype, at_least=64)
    size = min(padded_size(len(table), 32), block.rows())

    def cut(start: int, xp: Any, table: Array) -> Array:
        rows = table[start : start + size]
        missing = size - len(rows)
        return xp.pad(rows, [(0, missing), (0, 0)], constant_values=np.nan) if missing else rows

    starts = range(0, len(table), size)
    return jax.device_put([rearranged(functools.partial(cut, start), table) for start in starts])


@jax.jit
def _summary(rows: Array) -> Array:
    seen = ~jnp.isnan(rows)
    low, high = jnp.where(seen, rows, jnp.inf).min(0), jnp.where(seen, rows, -jnp.inf).max(0)
    return jnp.stack([seen.sum(0).astype(rows.dtype), jnp.nansum(rows, 0), low, high])


@functools.partial(jax.jit, static_argnums=0)
def _apply(
    function: Callable[..., Any],
    rows: Array,
    chosen: Array,
    centre: Array,
    scale: Array,
    *args: Any,
) -> Any:
    def on_shard(shards: Shards, shared: Any, rows: Array) -> Any:
        centre, scale, args = shared
        return function((rows - centre[None]) / scale[None], *args)

    return sum_shards(on_shard, (centre, scale, args), jnp.where(chosen[:, None], rows, jnp.nan))


def _squares(rows: Array) -> Array:
    return jnp.nansum(rows**2, 0)


def _counts(rows: Array) -> Array:
    return jnp.sum(~jnp.isnan(rows), 0, rows.dtype)


def _rows_with(rows: Array, columns: Array, least: Array) -> Array:
    return jnp.sum(jnp.sum(~jnp.isnan(rows) & columns[None], 1) >= least)


def _pair_counts(rows: Array) -> Array:
    return gram_of((~jnp.isnan(rows)).astype(rows.dtype))
