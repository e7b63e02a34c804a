"""A Kalman filter that runs on many segments of a series side by side, and then joins them.

Each segment is filtered as a function of the unknown mean of the state just before it, which
rides along as extra data columns. Covariances are held as their deviation from the prior's, so no
process noise is needed. The segment axis is last, so every operation is elementwise.
"""

import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcond.kernels.base import Kernel
from jaxcond.kernels.markov import Markov
from jaxcond.linalg.entries import (
    Entries,
    halved,
    mirrored,
    product,
    scaled,
    split,
    stacked,
    transposed,
)
from jaxcond.linalg.lanes import total
from jaxcond.linalg.tuning import CPU, tuning

# Up to this many entries in the mean, the filter keeps each as a vector of its own.
MAX_SEPARATE_ENTRIES = 24


class Series(NamedTuple):
    """Sorted observations, folded to (steps, ..., segments)."""

    times: Float[Array, "steps segments"]
    gaps: Float[Array, "steps segments"]
    columns: Float[Array, "steps c segments"]
    noise: Float[Array, "steps segments"]
    present: Bool[Array, "steps segments"]


class Segment(NamedTuple):
    """What a stretch of data says, as a function of the c columns and the s entries before it."""

    mean: Float[Array, "s c+s segments"]  # of the last state
    deviation: Float[Array, "s s segments"]
    gram: Float[Array, "c+s c+s segments"]
    log_determinant: Float[Array, " segments"]
    share: Float[Array, " segments"]  # the least share of a variance that was left at a pivot


def form_at(kernel: Kernel, times: Array, gaps: Array) -> Markov:
    """Return the state-space form of a kernel that is known to have one."""
    return cast(Markov, kernel.state_space(times, gaps))


def read(readout: np.ndarray, state: Any) -> Any:
    """Return the process value in each column of `state`."""
    return total(state[j] if w == 1 else w * state[j] for j, w in enumerate(readout.tolist()) if w)


def segment_count(size: int) -> int:
    """Return how many segments to cut a series into."""
    # About 1.6 √n segments balance the steps along each against the work of joining them. Their
    # number is an odd multiple of eight, which fills vector lanes and avoids cache-set conflicts.
    most = tuning().segments
    return min(most, 16 * int(size**0.5 / 10 * most / CPU.segments) + 8)


def fold(rows: Array, segments: int, mode: str = "constant") -> Array:
    """Cut the rows into segments, padding the last."""
    steps = -(-len(rows) // segments)
    rows = jnp.pad(rows, [(0, steps * segments - len(rows))] + [(0, 0)] * (rows.ndim - 1), mode)
    return jnp.moveaxis(rows.reshape(segments, steps, *rows.shape[1:]), 0, -1)


def unfold(folded: Array, count: int) -> Array:
    return lax.collapse(jnp.moveaxis(folded, -1, 0), 0, 2)[:count]


def empty(kernel: Kernel, series: Series) -> Segment:
    """Return segments with no data."""
    _, count, segments = series.columns.shape
    ones = jnp.ones(segments, series.times.dtype)
    size = len(form_at(kernel, ones, ones).readout)
    mean = jnp.eye(size, count + size, count, ones.dtype)[:, :, None] * ones[None, None]
    deviation, gram = (jnp.zeros((n, n, segments), ones.dtype) for n in (size, count + size))
    return Segment(mean, deviation, gram, 0 * ones, ones)


def advance(kernel: Kernel, segment: Segment, point: Series, tilt: Any = None) -> Segment:
    """Take in one more point. `tilt` is added to the predicted mean and deviation."""
    form, separate = form_at(kernel, point.times, point.gaps), isinstance(segment.mean, Entries)
    transition, prior, readout = form.as_entries() if separate else form.as_arrays(point.times)

    def widened(columns: Array) -> Any:
        """Append a column of zeros for each entry of the state before the segment."""
        unknown = segment.mean.shape[1] - columns.shape[1]
        if separate:
            zeros = np.zeros((len(columns), unknown), object)
            return np.hstack([split(columns), zeros]).view(Entries)
        return jnp.pad(columns, [(0, 0), (0, unknown), (0, 0)])

    mean = product(transition, segment.mean)
    deviation = product(product(transition, mirrored(segment.deviation)), transposed(transition))
    if tilt is not None:
        mean = mean + widened(tilt[0])
        deviation = deviation + (split(tilt[1]) if separate else tilt[1])
    deviation = mirrored(deviation)
    covariance = read(readout, deviation) + prior
    variance = jnp.where(point.present, read(readout, covariance) + point.noise, 1)
    weight = point.present.astype(variance.dtype) / variance
    surprise = widened(point.columns[None]) - read(readout, mean)[None]
    gain = scaled(covariance[:, None], weight)
    share = jnp.where(point.present, variance / (read(readout, prior) + point.noise), 1)
    return Segment(
        mean + gain * surprise,
        halved(deviation - gain * covariance[None]),
        halved(mirrored(segment.gram) + scaled(transposed(surprise), weight) * surprise),
        segment.log_determinant + jnp.log(variance),
        jnp.minimum(segment.share, lax.stop_gradient(share)),
    )


def run(kernel: Kernel, start: Segment, series: Series, tilts: Any = None) -> tuple[Segment, Any]:
    """Advance each segment through its points. Also return the mean and deviation after each."""
    lanes, count = start.share, series.columns.shape[1]
    if math.prod(start.mean.shape[:2]) <= MAX_SEPARATE_ENTRIES:
        start = start._replace(
            mean=split(start.mean),
            deviation=halved(split(start.deviation)),
            gram=halved(split(start.gram)),
        )

    def step(segment: Segment, inputs: Any) -> tuple[Segment, Any]:
        segment = advance(kernel, segment, *inputs)
        mean, deviation = segment.mean[:, :count], mirrored(segment.deviation)
        return segment, (stacked(mean, lanes), stacked(deviation, lanes))

    end, states = lax.scan(jax.checkpoint(step, prevent_cse=False), start, (series, tilts))
    deviation, gram = (stacked(mirrored(x), lanes) for x in (end.deviation, end.gram))
    return end._replace(mean=stacked(end.mean, lanes), deviation=deviation, gram=gram), states


def filter_segments(kernel: Kernel, series: Series, tilts: Any = None) -> Segment:
    """Return, for each segment, what all the data up to its end say."""
    nothing = empty(kernel, series)
    segments, _ = run(kernel, nothing, series, tilts)

    def double(segments: Segment, reach: Array) -> tuple[Segment, None]:
        return _join(shifted(segments, nothing, reach), segments), None

    levels = (len(nothing.share) - 1).bit_length()
    return lax.scan(jax.checkpoint(double, prevent_cse=False), segments, 2 ** jnp.arange(levels))[0]


def shifted(segments: Segment, nothing: Segment, reach: Array | int) -> Segment:
    """Return the segments `reach` places earlier."""

    def shift(values: Array, fill: Array) -> Array:
        count, both = values.shape[-1], jnp.concatenate([fill, values], -1)
        return lax.dynamic_slice_in_dim(both, count - reach, count, -1)

    return jax.tree.map(shift, segments, nothing)


def _join(first: Segment, second: Segment) -> Segment:
    """Integrate out the state between two segments."""
    size, width, _ = first.mean.shape
    count = width - size
    known = (jnp.arange(width) < count)[None, :, None]

    def substitute(matrix: Array) -> Array:
        return jnp.where(known, matrix, 0) + product(matrix[:, count:], first.mean)

    half, carried = substitute(second.gram), second.mean[:, count:]
    spread, pivots = _solve(product(first.deviation, second.gram[count:, count:]), first.deviation)
    correction = product(spread, half[count:])
    return Segment(
        substitute(second.mean) - product(carried, correction),
        second.deviation + product(product(carried, spread), transposed(carried)),
        first.gram + substitute(transposed(half)) - product(transposed(half[count:]), correction),
        first.log_determinant + second.log_determinant + total(map(jnp.log, pivots)),
        jnp.minimum(first.share, second.share),
    )


def _solve(matrix: Array, side: Array) -> tuple[Array, list[Array]]:
    """Return (I + matrix)⁻¹ side, and the pivots. The matrix is a contraction, so none vanish."""
    size = len(matrix)
    identity = jnp.eye(size, dtype=matrix.dtype)[:, :, None]
    work, pivots = jnp.concatenate([identity + matrix, side], 1), []
    for j in range(size):
        pivots.append(work[j, j])
        work -= (work[:, j] - identity[:, j])[:, None] * work[j][None] / work[j, j][None, None]
    return work[:, size:], pivots
