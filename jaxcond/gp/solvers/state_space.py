"""The exact solver for series, linear in their length."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcond.boundary.precision import cast
from jaxcond.branching import largest
from jaxcond.gp.solvers import kalman
from jaxcond.gp.solvers.base import Data, Evidence, Invertible, Solver
from jaxcond.gp.solvers.exact import MAX_MISFIT
from jaxcond.gp.solvers.kalman import Segment, Series, read
from jaxcond.kernels.base import Kernel, Points, readers
from jaxcond.linalg.entries import product, transposed
from jaxcond.linalg.pivoted import SLACK_DEVIATIONS
from jaxcond.linalg.rows import scan_rows
from jaxcond.linalg.tolerances import epsilon, rank_tolerance, resolution
from jaxcond.linalg.tuning import by_platform

MAX_STATE_SIZE = 8
# Each pass costs the square of its number of columns.
COLUMNS_PER_PASS = 8
# A posterior takes the noise to be at least this many times the least that the filter resolves.
LEAST_NOISE = 1.5


def time_column(kernel: Kernel, columns: int) -> int | None:
    """Return the one column that the kernel reads, if it has a small enough state-space form."""
    parts = list(readers(kernel, np.arange(columns)))
    used = {tuple(seen.tolist()) for _, seen in parts} or {(0,)}
    if len(used) > 1 or any(type(part).state_space is Kernel.state_space for part, _ in parts):
        return None
    column, *others = used.pop()
    readout = None if others else _readout.eval_shape(kernel, columns)
    return column if readout is not None and len(readout) <= MAX_STATE_SIZE else None


@functools.partial(jax.jit, static_argnums=1)  # for its cache of traces: it is never run
def _readout(kernel: Kernel, columns: int) -> Array | None:
    kernel, point = cast((kernel, jnp.zeros((1, columns))), np.float32)
    kernel.diagonal(point)  # checks the parameters' shapes
    form = kernel.state_space(point[:, 0], point[:, 0])
    return None if form is None else jnp.asarray(form.readout)


class StateSpace(Solver):
    """Kalman filtering along one input column: exact, in O(n) time and memory.

    It takes the Matérns, `DampedCosine`, `Brownian`, `Constant`, any other kernel with a
    `state_space` method, and their sums and products, up to a state size of 8. Times may be
    unsorted, repeated and irregular.
    """

    @property
    def has_linear_cost(self) -> bool:
        return True

    def prepared(self, kernel: Kernel, X: Points, y: Array) -> Solver:
        if time_column(kernel, X.shape[1]) is None:
            raise ValueError(
                "`StateSpace` takes one input column, and sums and products of the Matérns, "
                "`DampedCosine`, `Constant` and `Brownian` up to a state size of "
                f"{MAX_STATE_SIZE}. `Exact`, `Vecchia` and `Inducing` take any kernel."
            )
        return self

    def evidence(self, kernel: Kernel, data: Data) -> Evidence:
        return _filter(kernel, _in_order(kernel, data)[0])

    def condition(self, kernel: Kernel, data: Data) -> tuple["Smoother", Array, Array]:
        data, order = _in_order(kernel, data)
        size, dtype, prior = len(order), data.X.dtype, kernel.diagonal(data.X)
        least = LEAST_NOISE * resolution(size, dtype) * (prior + epsilon(dtype) * prior.max())
        exact = data.present & (data.noise == 0 if dtype == jnp.float32 else data.noise < least)
        # A second exact value at one time would add nothing but rounding.
        gaps, targets = jnp.diff(_times(kernel, data.X)), data.columns[:, 0]
        repeated = jnp.pad(exact[1:] & exact[:-1] & (gaps == 0), (1, 0))
        data, raised = data._replace(present=data.present & ~repeated), exact
        # The filter cannot pivot, so it interpolates by raising a noise that it might not resolve.
        if dtype == jnp.float32:  # here that shows in the results, so try without it first
            fixed, no = lax.stop_gradient((kernel, data)), jnp.array(False)
            raised &= lax.cond(largest(exact), lambda: _filter(*fixed).unresolved, lambda: no)
        noise = data.noise + lax.stop_gradient(jnp.where(raised, least - data.noise, 0))
        smoother, unresolved = _smooth(kernel, data._replace(noise=noise), order)
        misfit = jnp.where(repeated, targets - jnp.roll(targets, 1), noise * smoother.weights[:, 0])
        slack = SLACK_DEVIATIONS * jnp.sqrt(rank_tolerance(size, dtype) * prior)
        missed = abs(misfit) > jnp.maximum(slack, MAX_MISFIT * abs(targets).max())
        return smoother, unresolved, jnp.any(exact & missed)


def _times(kernel: Kernel, X: Points) -> Array:
    return X[:, time_column(kernel, X.shape[1])]


def _in_order(kernel: Kernel, data: Data) -> tuple[Data, Array]:
    times = lax.stop_gradient(_times(kernel, data.X))
    numbers = jnp.arange(len(times), dtype=jnp.int32)

    def sort() -> tuple[Data, Array]:
        order = lax.sort_key_val(times, numbers)[1]
        return jax.tree.map(lambda x: x.at[order].get(unique_indices=True), data), order

    return lax.cond(largest(times[1:] < times[:-1]), sort, lambda: (data, numbers))


def _on_series[T](function: Callable[[Series], T], kernel: Kernel, data: Data) -> T:
    """Call `function` on the data, cut into as many segments as suit the platform."""
    times = _times(kernel, data.X)

    def run(segments: int) -> T:
        rest = (kalman.fold(x, segments) for x in (jnp.diff(times, prepend=times[:1]), *data[1:]))
        return function(Series(kalman.fold(times, segments, "edge"), *rest))

    return by_platform(lambda: kalman.segment_count(len(times)), run)


def _evidence(prefixes: Segment, data: Data) -> Evidence:
    size, count = data.columns.shape
    resolved = prefixes.share[-1] > resolution(size, data.X.dtype)
    log_determinant = prefixes.log_determinant[-1]
    unresolved = ~resolved | ~jnp.isfinite(log_determinant)
    return Evidence(log_determinant, prefixes.gram[:count, :count, -1], unresolved)


def _filter(kernel: Kernel, data: Data) -> Evidence:
    return _on_series(lambda x: _evidence(kalman.filter_segments(kernel, x), data), kernel, data)


def _smooth(kernel: Kernel, data: Data, order: Array) -> tuple["Smoother", Array]:
    (_, gram, unresolved), share, *per_point = _on_series(
        functools.partial(_both_passes, kernel, data), kernel, data
    )
    return Smoother(gram, share, data, order, *per_point), unresolved


def _both_passes(kernel: Kernel, data: Data, series: Series) -> tuple[Any, ...]:
    """Run the filter, and get the backward pass from it by reverse-mode differentiation."""
    size, count = data.columns.shape
    nothing = kalman.empty(kernel, series)
    # One gradient serves two sums: the means and the data move only the quadratic forms, and at
    # this weight those add nothing to the log-determinant's slopes in the variances.
    faint = epsilon(data.X.dtype) ** 2

    def total(tilts: Any, columns: Array, noise: Array) -> tuple[Array, Segment]:
        prefixes = kalman.filter_segments(
            kernel, series._replace(columns=columns, noise=noise), tilts
        )
        evidence = _evidence(prefixes, data)
        return evidence.log_determinant + faint / 2 * jnp.trace(evidence.gram), prefixes

    shapes = nothing.mean[:, :count].shape, nothing.deviation.shape
    tilts = tuple(jnp.zeros((len(series.times), *shape), data.X.dtype) for shape in shapes)
    slopes, prefixes = jax.grad(total, (0, 1, 2), has_aux=True)(tilts, series.columns, series.noise)
    (pull, information), weights, precisions = slopes
    information = (information + information.swapaxes(1, 2)) / 2
    _, filtered = kalman.run(kernel, kalman.shifted(prefixes, nothing, 1), series)
    per_point = (*filtered, -pull / faint, information, weights / faint, precisions)
    unfolded = (kalman.unfold(x, size) for x in per_point)
    return _evidence(prefixes, data), prefixes.share[-1], *unfolded


class Smoother(Invertible):
    """What the data before each point, and the data from it on, say about the state there."""

    data: Data  # sorted by time
    order: Int[Array, " n"]
    mean: Float[Array, "n s c"]  # given the points up to this one
    deviation: Float[Array, "n s s"]
    pull: Float[Array, "n s c"]  # of this point and later ones on the predicted mean
    information: Float[Array, "n s s"]
    weights: Float[Array, "n c"]
    precision: Float[Array, " n"]

    @property
    def terms(self) -> int:
        return 8 * self.mean[0].size

    def moments(self, kernel: Kernel, X: Points, nearby: Array | None) -> tuple[Array, Array]:
        known, times = _times(kernel, self.data.X), _times(kernel, X)
        after = jnp.searchsorted(known, times, side="right")

        def side(index: Array, sign: int, *arrays: Array) -> tuple[Any, list[Array]]:
            exists = (index >= 0) & (index < len(known))
            gaps = jnp.where(exists, sign * (times - jnp.take(known, index, mode="clip")), 0)
            values = (jnp.moveaxis(jnp.take(x, index, 0, mode="clip"), 0, -1) for x in arrays)
            form = kalman.form_at(kernel, times if sign > 0 else times + gaps, gaps).as_arrays(
                times
            )
            return form, [jnp.where(exists[None, None], x, 0) for x in values]

        (arrive, prior, readout), (mean, deviation) = side(after - 1, 1, self.mean, self.deviation)
        (leave, _, _), (pull, information) = side(after, -1, self.pull, self.information)
        row = read(readout, arrive)[None]
        covariance = product(product(row, deviation), transposed(arrive)) + prior[None]
        onward = product(covariance, transposed(leave))
        explained = product(product(onward, information), transposed(onward))[0, 0]
        projected = product(row, mean) + product(onward, pull)
        return projected[0].T, read(readout, covariance[0]) - explained

    def _with_columns(self, kernel: Kernel, columns: Array) -> "Smoother":
        columns = jnp.where(self.data.present[:, None], columns, 0)
        return _smooth(kernel, self.data._replace(columns=columns), self.order)[0]

    def covariance(self, kernel: Kernel, X: Points, nearby: Array | None) -> Array:
        def explained(part: Points) -> Array:
            smoother = self._with_columns(kernel, kernel.matrix(self.data.X, part))
            return smoother.moments(kernel, X, None)[0].T

        return kernel.matrix(X, X) - scan_rows(explained, (X,), COLUMNS_PER_PASS)

    def solve(self, kernel: Kernel, columns: Array) -> Array:
        def on_part(part: Array) -> Array:
            ordered = jnp.take(part.T, self.order, 0, mode="clip")
            weights = self._with_columns(kernel, ordered).weights
            return jnp.zeros_like(part).at[:, self.order].set(weights.T, mode="drop")

        return scan_rows(on_part, (columns.T,), COLUMNS_PER_PASS).T

    def precisions(self, kernel: Kernel, count: int) -> Array:
        zeros = jnp.zeros(count, self.precision.dtype)
        return zeros.at[self.order].set(self.precision, mode="drop")
