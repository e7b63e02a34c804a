"""Every size that depends on the platform, and the choice between them.

A traced program may be lowered for any platform, so code that reads `tuning()` runs inside
`by_platform`, unless the boundary or a lowering rule has already said which platform it is.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxcond.boundary.platform import platform, shaped_for


class Tuning(NamedTuple):
    """Sizes that trade cache misses against launch overhead and compile time."""

    lane_bytes: int  # of the small matrices that one step of an unrolled elimination reads
    max_lane_rows: int
    block_bytes: int  # of the widest array in one step of a loop over library calls
    max_lane_pivots: int  # beyond this the unrolled code compiles slowly and loses to the library
    max_thread_work: int  # pivots × width², up to which each entry gets its own vector
    careful_rows: int  # rows that take the rank-revealing path along with a singular one
    subset_rows: int  # rows with different masks that are padded to one size
    subset_bytes: int  # of their padded matrices
    tile_size: int  # the most rows of a kernel matrix that are eliminated at a time
    segments: int  # pieces of a series that are filtered side by side
    loops_are_cheap: bool  # whether many small steps in a row cost no more than one wide step
    branches_are_cheap: bool  # a GPU waits for the host at each


# Each step fits a core's cache.
CPU = Tuning(
    lane_bytes=2**15,
    max_lane_rows=248,
    block_bytes=2**21,
    max_lane_pivots=20,
    max_thread_work=0,
    careful_rows=16,
    subset_rows=64,
    subset_bytes=2**27,
    tile_size=256,
    segments=1000,
    loops_are_cheap=True,
    branches_are_cheap=True,
)
# Each step keeps a large device busy, within a few gigabytes of scratch.
ACCELERATOR = Tuning(
    lane_bytes=5 * 2**30,
    max_lane_rows=2**24,
    block_bytes=2**28,
    max_lane_pivots=20,
    max_thread_work=5000,
    careful_rows=2**15,
    subset_rows=2**18,
    subset_bytes=2**30,
    tile_size=1024,
    segments=2**14,
    loops_are_cheap=False,
    branches_are_cheap=False,
)

# With fewer matrices than this, vector lanes stay empty and do not repay their compile time.
MIN_LANE_ROWS = 16
# The rank-revealing path holds about this many times the arrays of the plain one.
CAREFUL_COPIES = 4


def tuning() -> Tuning:
    """Return the sizes for the platform that is being traced for."""
    assert platform.value, "The platform is not known here: use `by_platform`."
    return CPU if platform.value == "cpu" else ACCELERATOR


def by_platform[Choice: Hashable, T](choose: Callable[[], Choice], run: Callable[[Choice], T]) -> T:
    """Return `run(choose())`, with the choice of the platform that the program is lowered for.

    If that is not known yet and the choices differ, both are traced, and one is compiled.
    """

    def on[R](name: str, function: Callable[[], R]) -> R:
        with shaped_for(name):
            return function()

    for_cpu, for_others = on("cpu", choose), on("gpu", choose)
    if for_cpu == for_others:
        return run(for_cpu)
    return lax.platform_dependent(
        cpu=lambda: on("cpu", functools.partial(run, for_cpu)),
        default=lambda: on("gpu", functools.partial(run, for_others)),
    )


class Block(NamedTuple):
    """As many rows as one step of a loop should take, if each holds so many numbers."""

    entries: int
    dtype: DTypeLike
    at_least: int = 1

    def rows(self, limit: int | None = None) -> int:
        """Return how many rows fit `limit` bytes, by default the platform's `block_bytes`."""
        row_bytes = max(1, self.entries) * np.dtype(self.dtype).itemsize
        return max(self.at_least, (limit or tuning().block_bytes) // row_bytes)


def lane_rows(entries: int, dtype: DTypeLike) -> int:
    """Return how many small matrices of so many entries to work on at a time."""
    rows = min(tuning().max_lane_rows, Block(entries, dtype).rows(tuning().lane_bytes))
    # An odd multiple of eight fills vector lanes, yet spreads its strides over the cache sets.
    return (rows - 8) // 16 * 16 + 8 if rows >= 24 else MIN_LANE_ROWS


def careful_rows(size: int, dtype: DTypeLike) -> int:
    """Return how many matrices of this size take the rank-revealing path together."""
    return min(tuning().careful_rows, Block(CAREFUL_COPIES * size * size, dtype).rows())
