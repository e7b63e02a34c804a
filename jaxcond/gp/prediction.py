"""Predictions at new points, and at each data point from the others."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcond.boundary import Checked, Status, Stored, check, public
from jaxcond.boundary.inputs import owned
from jaxcond.boundary.module import stackable
from jaxcond.boundary.padding import CUBIC_RUNGS, padded, picked, unpadded
from jaxcond.boundary.tables import check_same_rows
from jaxcond.branching import select_members
from jaxcond.covariance import Covariance, Dense
from jaxcond.gaussian.distribution import Gaussian, Marginals
from jaxcond.gaussian.linear import check_noise
from jaxcond.gp.centring import about, restored
from jaxcond.gp.means import Frame, at_points, prior_mean
from jaxcond.gp.model import (
    GP,
    as_point_noise,
    check_points,
    check_resolved,
    noise_of,
    to_data,
)
from jaxcond.gp.posterior import Posterior, check_intact
from jaxcond.gp.rounding import way_to_float64
from jaxcond.gp.solvers.base import Predictor
from jaxcond.kernels.base import Points
from jaxcond.linalg.attach import with_value
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import diagonal_matrix, gram_of, matmul, matvec, symmetrize
from jaxcond.linalg.rows import scan_rows
from jaxcond.linalg.sharding import map_shards
from jaxcond.linalg.tolerances import epsilon, rank_tolerance
from jaxcond.linalg.validity import repair

# A predictive covariance sums n products, so it is about this much rougher than a single one.
ROUGHNESS = 30
# A predicted mean may be rounded by this share of the targets' spread.
MAX_MEAN_ROUNDING = 0.003

# The new points, what `locate` found out about them, and their noise if it is not the model's.
Queries = tuple[Points, Any, Float[Array, " m"] | None]


@stackable
def predict(post: Posterior, X_new: Any, noisy: bool = False, noise: Any = None) -> Gaussian:
    """Return the joint distribution of the process at new points.

    The mean and the variance are computed in chunks, in bounded memory. The covariance is built
    only if it is read.

    Args:
        post: The result of `posterior` or `update`.
        X_new: Shape (m,) or (m, d).
        noisy: Predict observations, by adding the model's noise.
        noise: Add these noise variances instead: one number, or one for each new point.
    """
    check_same_rows(X_new=X_new, noise=noise)
    points = post.as_inputs(X_new)
    X = about(post.frame.origin, points)
    if noisy and noise is None and post.rows.noise is not None and not callable(post.gp.noise):
        raise ValueError("The model has per-point noise, so give the new points' as `noise=`.")
    noise = as_point_noise(noise if noisy or noise is not None else 0, len(X), X.dtype)
    gp, predictor = post.gp.replace(solver=None, labels=None), post.predictor.resized()
    queries = owned(X), predictor.locate(gp.kernel, X), owned(noise)
    state = Predicted(post.frame, gp, predictor, queries, None, data_dtype=post.data_dtype)
    # A mean that is much cheaper than the variance leaves that until it is read.
    wanted = True, not post.predictor.cheap_mean
    mean, variance = _some_moments(state.bare(), wanted, points.dtype, queries)
    covariance = state.replace(known_variance=variance, data_dtype=mean.dtype.name)
    return Gaussian(restored(post.frame.origin, X, mean), covariance)


@stackable
def cross_validate(post: Posterior) -> Marginals:
    """Return the mean and the variance of each y_i given all the others, in closed form.

    The variance includes the noise. A row whose target is NaN gets its prediction.
    """
    mean, variance = unpadded(_left_out(post.padded()), len(post.rows.y))
    return Marginals(restored(post.frame.origin, post.rows.X, mean), variance)


class Predicted(Covariance, Stored):
    """The covariance of a prediction, which is computed when it is read."""

    frame: Frame
    gp: GP
    predictor: Predictor
    queries: Queries
    known_variance: Float[Array, " m"] | None

    @property
    def anchor(self) -> Array:
        return self.predictor.gram

    @property
    def shape(self) -> tuple[int, ...]:
        return self.queries[0].shape[:-1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.data_dtype)

    def bare(self) -> "Predicted":
        return self.replace(queries=None, known_variance=None)

    @property
    def _given(self) -> np.dtype:
        """The dtype that the points came in. If they were centred, `predict` has checked that."""
        return np.dtype(np.float64) if self.frame.origin else self.queries[0].dtype

    @stackable
    def read_variance(self) -> Array:
        if self.known_variance is not None:
            return self.known_variance
        return _some_moments(self.bare(), (False, True), self._given, self.queries)[1]

    @stackable
    def as_matrix(self) -> Array:
        count, queries = self.shape[-1], padded(self.queries, rungs=CUBIC_RUNGS)
        return unpadded(_covariance(self.bare(), self._given, queries), count, count)

    read_matrix = as_matrix

    def settled(self, to_draw: bool = False) -> Covariance:
        return Dense(self.as_matrix())

    def narrowed(self, indices: Indices) -> Covariance:
        def part(rows: Array) -> Array:
            return picked(rows, indices.positions(), len(self.batch_shape))

        return self.replace(queries=jax.tree.map(part, self.queries), known_variance=None)


class _Moments(NamedTuple):
    mean: Float[Array, " m"]
    variance: Float[Array, " m"]
    trend_root: Float[Array, "m p"]  # of the part of the covariance that the trend adds
    noise: Float[Array, " m"]


def trend_fit(gram: Float[Array, "c c"]) -> tuple[Array, Array]:
    """Return the trend's coefficients, and a root of their covariance."""
    if len(gram) == 1:
        return gram[0, 1:], gram[1:, 1:]
    results = eliminate(gram[1:, 1:], ["weights", "inverse_root"], gram[1:, 0])
    return results["weights"], results["inverse_root"]


def _moments(state: Posterior | Predicted, queries: Queries) -> _Moments:
    def on_shard(shared: tuple[Predicted, tuple[Array, Array]], queries: Queries) -> _Moments:
        state, (coefficients, root) = shared

        def on_chunk(X: Points, nearby: Any, noise: Array | None) -> _Moments:
            projected, variance = state.predictor.moments(state.gp.kernel, X, nearby)
            known, basis = prior_mean(state.gp, state.frame, X)
            leftover = basis - projected[:, 1:]
            mean = known + projected[:, 0] + matvec(leftover, coefficients)
            spread = matmul(leftover, root)
            noise = at_points(state.gp.noise, X) if noise is None else noise
            variance = with_value(variance, jnp.maximum(variance, 0))
            return _Moments(mean, variance + jnp.sum(spread**2, 1) + noise, spread, noise)

        return scan_rows(on_chunk, queries, state.predictor.chunk)

    return map_shards(on_shard, (state, trend_fit(state.anchor)), queries)


def _check_queries(state: Predicted, X: Points, given: np.dtype, noise: Array) -> Status:
    frame, kernel, predictor, gram = state.frame, state.gp.kernel, state.predictor, state.anchor
    status = check_intact(gram) + check_points(kernel, X, given, frame) + check_noise(noise)
    basis = prior_mean(state.gp, frame, X)[1]
    if basis.shape[1]:
        status += check(
            eliminate(gram[1:, 1:], [], basis * jnp.sqrt(gram[1, 1]))["contradictory"].any(),
            "The data do not determine the trend at a new point: they are too few for its degree, "
            "or a column is constant. Lower the degree.",
        )
    if X.dtype != jnp.float32:
        return status
    # The weights may cancel beyond float32's reach, above all if a float64 posterior was rounded.
    rough = predictor.share < rank_tolerance(min(predictor.terms, 8), X.dtype)
    rough |= epsilon(X.dtype) * predictor.cancellation(kernel, frame.spread) > MAX_MEAN_ROUNDING
    return status + check(
        rough, f"The posterior's noise is too small for a prediction in float32. {way_to_float64()}"
    )


@public(process=True, pad=padded)
def _some_moments(
    state: Predicted, wanted: tuple[bool, bool], given: np.dtype, queries: Queries
) -> Checked[list[Any]]:
    moments = _moments(state, queries)
    status = _check_queries(state, queries[0], given, moments.noise)
    status += check_resolved(jnp.isnan(moments.mean).any(), moments.mean.dtype)
    return [x if flag else None for x, flag in zip(moments, wanted, strict=False)], status


@public(process=True)
def _covariance(state: Predicted, given: np.dtype, queries: Queries) -> Checked[Array]:
    (X, nearby, _), kernel, moments = queries, state.gp.kernel, _moments(state, queries)
    matrix = symmetrize(state.predictor.covariance(kernel, X, nearby))
    matrix, _ = repair(matrix, lax.stop_gradient(kernel.diagonal(X)), margin=ROUGHNESS)
    matrix += symmetrize(gram_of(moments.trend_root.T)) + diagonal_matrix(moments.noise)
    return matrix, _check_queries(state, X, given, moments.noise)


@public(process=True)
def _left_out(post: Posterior) -> Checked[Marginals]:
    rows, predictor = post.rows, post.invertible("cross_validate")
    data, _ = to_data(post.gp, rows, rows.X.dtype, post.frame)
    solved = predictor.solve(post.gp.kernel, data.columns)
    coefficients, root = trend_fit(post.anchor)
    weights = solved[:, 0] - matvec(solved[:, 1:], coefficients)
    own = predictor.precisions(post.gp.kernel, len(rows.y))
    precision = own - jnp.sum(matmul(solved[:, 1:], root) ** 2, 1)
    variance = 1 / jnp.where(data.present, precision, 1)
    left_out = Marginals(jnp.where(data.present, rows.y, 0) - weights * variance, variance)
    fresh = Marginals(*_moments(post, (rows.X, None, noise_of(post.gp, rows)))[:2])
    return select_members(data.present, left_out, fresh), check_intact(post.anchor) + check(
        jnp.any(data.present & ~(precision > 100 * epsilon(own.dtype) * own)),
        "`cross_validate` cannot leave a point out if noise-free data determine it exactly, or if "
        "the trend depends on it alone. Give the model some noise, or lower the trend's degree.",
    )
