"""Every size that depends on the platform."""

from typing import NamedTuple

import jax


class Tuning(NamedTuple):
    """Sizes that trade cache misses against launch overhead and compile time."""

    chunk_entries: int  # matrix entries that one step of a loop over small matrices holds
    max_chunk_rows: int
    block_entries: int  # entries that one step of a loop over matrix products holds
    max_lane_pivots: int  # beyond this the unrolled code compiles slowly and loses to LAPACK
    careful_rows: int  # rows that take the rank-revealing path along with a singular one
    subset_rows: int  # rows with different masks that are padded to one size
    tile_size: int  # the most rows of a kernel matrix that are eliminated at a time
    segments: int  # pieces of a series that are filtered side by side
    loops_are_cheap: bool  # whether many small steps in a row cost no more than one wide step


CPU = Tuning(
    chunk_entries=2**12,
    max_chunk_rows=248,
    block_entries=2**18,
    max_lane_pivots=20,
    careful_rows=16,
    subset_rows=64,
    tile_size=256,
    segments=1000,
    loops_are_cheap=True,
)
# Sized so that each step keeps a large device busy within a few hundred megabytes.
ACCELERATOR = Tuning(
    chunk_entries=2**26,
    max_chunk_rows=2**20,
    block_entries=2**26,
    max_lane_pivots=20,
    careful_rows=4096,
    subset_rows=2**14,
    tile_size=4096,
    segments=2**14,
    loops_are_cheap=False,
)
_SIZES = {"cpu": CPU}

# With fewer matrices than this, vector lanes stay empty and do not repay their compile time.
MIN_LANE_ROWS = 16


def tuning() -> Tuning:
    """Return the sizes for JAX's default backend."""
    return _SIZES.get(jax.default_backend(), ACCELERATOR)


def chunk_rows(entries_per_row: int) -> int:
    """Return how many small matrices to work on at a time."""
    sizes = tuning()
    rows = min(sizes.max_chunk_rows, sizes.chunk_entries // max(1, entries_per_row))
    # An odd multiple of eight fills vector lanes, yet spreads its strides over the cache sets.
    return (rows - 8) // 16 * 16 + 8 if rows >= 24 else MIN_LANE_ROWS


def careful_rows(size: int) -> int:
    """Return how many matrices of this size take the rank-revealing path together."""
    return min(tuning().careful_rows, block_rows(size * size))


def block_rows(entries_per_row: int, at_least: int = 1) -> int:
    """Return how many rows to put through a matrix product at a time."""
    return max(at_least, tuning().block_entries // max(1, entries_per_row))
