"""The exact solver for series, linear in their length."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcond.branching import largest
from jaxcond.gp.solvers import kalman
from jaxcond.gp.solvers.base import Data, Evidence, Invertible, Solver
from jaxcond.gp.solvers.kalman import Segment, Series, read
from jaxcond.inputs import promote
from jaxcond.kernels.base import Combination, Constant, Kernel, Points
from jaxcond.kernels.markov import markov, state_size
from jaxcond.linalg.entries import product, transposed
from jaxcond.linalg.rows import scan_rows
from jaxcond.linalg.tolerances import epsilon, resolution

MAX_STATE_SIZE = 8
# Each pass costs the square of its number of columns.
COLUMNS_PER_PASS = 8


def time_column(kernel: Kernel, columns: int) -> int | None:
    """Return the one column that the kernel reads, if it has a small enough state-space form."""

    def used(kernel: Kernel, numbers: np.ndarray) -> set[int]:
        numbers = kernel.columns(numbers)
        if isinstance(kernel, Combination):
            return set().union(*(used(part, numbers) for part in kernel.parts))
        return set() if isinstance(kernel, Constant) else set(numbers.tolist())

    read_columns = used(kernel, np.arange(columns))
    fits = len(read_columns) <= 1 and state_size(kernel) <= MAX_STATE_SIZE
    return min(read_columns, default=0) if fits else None


@jax.jit
def variance_at(kernel: Kernel, point: Float[Array, "1 d"]) -> Array:
    kernel, point = promote(kernel, point)
    return kernel.diagonal(point)[0]


class StateSpace(Solver):
    """Kalman filtering along one input column: exact, in O(n) time and memory.

    It takes the Matérns, `DampedCosine`, `Brownian`, `Constant`, their sums, and products of the
    stationary ones, up to a state size of 8. Times may be unsorted, repeated and irregular.
    """

    def prepared(self, kernel: Kernel, X: Any, y: Any) -> Solver:
        if time_column(kernel, X.shape[1]) is None:
            raise ValueError(
                "`StateSpace` takes one input column, and sums and products of the Matérns, "
                "`DampedCosine`, `Constant` and `Brownian` up to a state size of "
                f"{MAX_STATE_SIZE}. `Exact`, `Vecchia` and `Inducing` take any kernel."
            )
        variance_at(kernel, X[-1:])  # checks the parameters' shapes
        return self

    def evidence(self, kernel: Kernel, data: Data) -> Evidence:
        series = _series(kernel, _in_order(kernel, data)[0])
        return _evidence(kalman.filter_segments(kernel, series), data)

    def condition(self, kernel: Kernel, data: Data) -> tuple["Smoother", Array, Array]:
        smoother, unresolved = _smooth(kernel, *_in_order(kernel, data))
        return smoother, unresolved, jnp.array(False)


def _times(kernel: Kernel, X: Points) -> Array:
    return X[:, time_column(kernel, X.shape[1])]


def _in_order(kernel: Kernel, data: Data) -> tuple[Data, Array]:
    times = lax.stop_gradient(_times(kernel, data.X))
    numbers = jnp.arange(len(times), dtype=jnp.int32)

    def sort() -> tuple[Data, Array]:
        order = lax.sort_key_val(times, numbers)[1]
        return jax.tree.map(lambda x: x.at[order].get(unique_indices=True), data), order

    return lax.cond(largest(times[1:] < times[:-1]), sort, lambda: (data, numbers))


def _series(kernel: Kernel, data: Data) -> Series:
    times = _times(kernel, data.X)
    rest = map(kalman.fold, (jnp.diff(times, prepend=times[:1]), *data[1:]))
    return Series(kalman.fold(times, "edge"), *rest)


def _evidence(prefixes: Segment, data: Data) -> Evidence:
    size, count = data.columns.shape
    resolved = prefixes.share[-1] > resolution(size, data.X.dtype)
    log_determinant = prefixes.log_determinant[-1]
    unresolved = ~resolved | ~jnp.isfinite(log_determinant)
    return Evidence(log_determinant, prefixes.gram[:count, :count, -1], unresolved)


def _smooth(kernel: Kernel, data: Data, order: Array) -> tuple["Smoother", Array]:
    """Run the filter, and get the backward pass from it by reverse-mode differentiation."""
    series, (size, count) = _series(kernel, data), data.columns.shape
    nothing = kalman.empty(kernel, series)
    # Scaled down by this, the quadratic forms leave the log-determinant's derivatives untouched.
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
    _, gram, unresolved = _evidence(prefixes, data)
    unfolded = (kalman.unfold(x, size) for x in per_point)
    return Smoother(gram, prefixes.share[-1], data, order, *unfolded), unresolved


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

    def moments(self, kernel: Kernel, X: Points, nearby: Any) -> tuple[Array, Array]:
        known, times = _times(kernel, self.data.X), _times(kernel, X)
        after = jnp.searchsorted(known, times, side="right")

        def side(index: Array, sign: int, *arrays: Array) -> tuple[Any, list[Array]]:
            exists = (index >= 0) & (index < len(known))
            gaps = jnp.where(exists, sign * (times - jnp.take(known, index, mode="clip")), 0)
            values = (jnp.moveaxis(jnp.take(x, index, 0, mode="clip"), 0, -1) for x in arrays)
            form = markov(kernel, times, gaps).as_arrays(times)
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

    def covariance(self, kernel: Kernel, X: Points, nearby: Any) -> Array:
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

    def precisions(self, count: int) -> Array:
        zeros = jnp.zeros(count, self.precision.dtype)
        return zeros.at[self.order].set(self.precision, mode="drop")
