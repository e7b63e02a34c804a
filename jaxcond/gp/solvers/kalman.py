"""A Kalman filter that runs on many segments of a series side by side, and then joins them.

Each segment is filtered as a function of the unknown mean of the state just before it, which
rides along as extra data columns. Covariances are held as their deviation from the prior's, so no
process noise is needed. The segment axis is last, so every operation is elementwise.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcond.kernels.base import Kernel
from jaxcond.kernels.markov import markov, state_size
from jaxcond.linalg.lanes import total
from jaxcond.linalg.tuning import tuning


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


def product(a: Array, b: Array) -> Array:
    """Multiply the matrices in the first two axes."""
    return total(a[:, j, None] * b[None, j] for j in range(a.shape[1]))


def transposed(a: Array) -> Array:
    return a.swapaxes(0, 1)


def read(readout: Any, state: Array) -> Array:
    """Return the process value in each column of `state`."""
    return total(state[j] for j in readout.nonzero()[0])


def fold(rows: Array, mode: str = "constant") -> Array:
    """Cut the rows into segments, padding the last."""
    segments = min(tuning().segments, 8 * math.ceil(len(rows) ** 0.5 / 8))
    steps = -(-len(rows) // segments)
    rows = jnp.pad(rows, [(0, steps * segments - len(rows))] + [(0, 0)] * (rows.ndim - 1), mode)
    return jnp.moveaxis(rows.reshape(segments, steps, *rows.shape[1:]), 0, -1)


def unfold(folded: Array, count: int) -> Array:
    return lax.collapse(jnp.moveaxis(folded, -1, 0), 0, 2)[:count]


def empty(kernel: Kernel, series: Series) -> Segment:
    """Return segments with no data."""
    size, (_, count, segments) = int(state_size(kernel)), series.columns.shape
    ones = jnp.ones(segments, series.times.dtype)
    mean = jnp.eye(size, count + size, count, ones.dtype)[:, :, None] * ones[None, None]
    deviation, gram = (jnp.zeros((n, n, segments), ones.dtype) for n in (size, count + size))
    return Segment(mean, deviation, gram, 0 * ones, ones)


def advance(kernel: Kernel, segment: Segment, point: Series, tilt: Any = None) -> Segment:
    """Take in one more point. `tilt` is added to the predicted mean and deviation."""
    transition, prior, readout = markov(kernel, point.times, point.gaps)
    mean = product(transition, segment.mean)
    deviation = product(product(transition, segment.deviation), transposed(transition))
    unknown = [(0, mean.shape[1] - len(point.columns)), (0, 0)]
    if tilt is not None:
        mean, deviation = mean + jnp.pad(tilt[0], [(0, 0), *unknown]), deviation + tilt[1]
    covariance = read(readout, deviation) + prior
    variance = jnp.where(point.present, read(readout, covariance) + point.noise, 1)
    weight = point.present / variance
    surprise = jnp.pad(point.columns, unknown) - read(readout, mean)
    share = jnp.where(point.present, variance / (read(readout, prior) + point.noise), 1)
    return Segment(
        mean + covariance[:, None] * surprise[None] * weight[None, None],
        deviation - covariance[:, None] * covariance[None] * weight[None, None],
        segment.gram + surprise[:, None] * surprise[None] * weight[None, None],
        segment.log_determinant + jnp.log(variance),
        jnp.minimum(segment.share, lax.stop_gradient(share)),
    )


def filter_segments(kernel: Kernel, series: Series, tilts: Any = None) -> Segment:
    """Return, for each segment, what all the data up to its end say."""
    nothing = empty(kernel, series)
    step = jax.checkpoint(lambda *args: (advance(kernel, args[0], *args[1]), None), prevent_cse=False)
    segments, _ = lax.scan(step, nothing, (series, tilts))

    def double(segments: Segment, reach: Array) -> tuple[Segment, None]:
        return _join(shifted(segments, nothing, reach), segments), None

    levels = (len(nothing.share) - 1).bit_length()
    return lax.scan(jax.checkpoint(double, prevent_cse=False), segments, 2 ** jnp.arange(levels))[0]


def shifted(segments: Segment, nothing: Segment, reach: Any) -> Segment:
    """Return the segments `reach` places earlier."""

    def shift(values: Array, fill: Array) -> Array:
        count = values.shape[-1]
        return lax.dynamic_slice_in_dim(jnp.concatenate([fill, values], -1), count - reach, count, -1)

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
