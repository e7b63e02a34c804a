"""Predictions at new points, and at each data point from the others."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcond.covariance import Covariance, Dense
from jaxcond.covariance.base import Structure
from jaxcond.errors import checked, poison, report
from jaxcond.gaussian.distribution import Gaussian, Marginals
from jaxcond.gp.means import Frame, at_points, prior_mean
from jaxcond.gp.model import (
    GP,
    PRECISION_REMEDY,
    Rows,
    as_point_noise,
    padded_rows,
    report_noise,
    report_points,
    report_unresolved,
    to_data,
)
from jaxcond.gp.posterior import Posterior
from jaxcond.gp.solvers.base import Invertible, Predictor
from jaxcond.inputs import cast
from jaxcond.kernels.base import Points
from jaxcond.linalg.attach import with_value
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import diagonal_matrix, gram_of, matmul, matvec, symmetrize
from jaxcond.linalg.rows import scan_rows
from jaxcond.linalg.sharding import map_shards
from jaxcond.linalg.tolerances import epsilon, rank_tolerance
from jaxcond.linalg.validity import repair
from jaxcond.padding import padded, unpadded
from jaxcond.precision import in_precision

# A predictive covariance sums n products, so it is about this much rougher than a single one.
ROUGHNESS = 30
# A predicted mean may be rounded by this share of the targets' spread.
MAX_MEAN_ROUNDING = 0.003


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
    mean, covariance = predicted(post, X_new, noisy, noise)
    return Gaussian(jnp.asarray(mean), covariance)


def predicted(post: Posterior, X_new: Any, noisy: bool, noise: Any) -> tuple[Any, "Predicted"]:
    """Like `predict`, but the mean keeps the posterior's precision."""
    X = post.as_inputs(X_new)
    if noisy and noise is None and post.rows.noise is not None:
        raise ValueError("The model has per-point noise, so give the new points' as `noise=`.")
    noise = as_point_noise(noise if noisy or noise is not None else 0.0, len(X))
    nearby = post.predictor.locate(post.gp.kernel, X)
    lazy = Predicted(post.frame, post.gp, post.predictor, (X, nearby, noise), None)
    if post.predictor.cheap_mean:
        return lazy.moments("mean")[0], lazy
    mean, variance = lazy.moments("mean", "variance")
    return mean, Predicted(post.frame, post.gp, post.predictor, lazy.queries, variance)


def cross_validate(post: Posterior) -> Marginals:
    """Return the mean and the variance of each y_i given all the others, in closed form.

    The variance includes the noise. A row whose target is NaN gets its prediction.
    """
    post.invertible("cross_validate")
    arguments = post.frame, post.gp, post.predictor, padded_rows(post.rows)
    results = in_precision(_cross_validate, *arguments, like=post.frame, keep=False)
    return unpadded(results, len(post.rows.y))


class Predicted(Covariance):
    """The covariance of a prediction, which is computed when it is read."""

    frame: Frame
    gp: GP
    predictor: Predictor
    queries: tuple[Points, Any, Any]  # the points, what `locate` found, and the noise
    known_variance: Float[Array, " m"] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.queries[0].shape[:-1]

    def _run(self, function: Callable[..., Any], queries: Any) -> Any:
        if self.predictor.gram.ndim > 2:
            raise ValueError(
                "Read a prediction's variance inside the function given to `jax.vmap`."
            )
        return in_precision(function, self.frame, self.gp, self.predictor, queries, like=self.frame)

    def moments(self, *wanted: str) -> Any:
        """Return the "mean", the "variance" or both, in the posterior's precision."""
        if wanted == ("variance",) and self.known_variance is not None:
            return (self.known_variance,)
        function = functools.partial(_checked_moments, wanted=wanted)
        return unpadded(self._run(function, padded(self.queries)), self.shape[-1])

    def full(self) -> Any:
        """Return the matrix, in the posterior's precision."""
        return self._run(_covariance, self.queries)

    def variance(self) -> Array:
        return jnp.asarray(self.moments("variance")[0])

    def as_matrix(self) -> Array:
        return jnp.asarray(self.full())

    def settled(self) -> Structure:
        return Dense(self.full())

    def read(self, name: str) -> Array:
        return getattr(self, name)()


def trend_fit(gram: Float[Array, "c c"]) -> tuple[Array, Array]:
    """Return the trend's coefficients, and a root of their covariance."""
    if len(gram) == 1:
        return gram[0, 1:], gram[1:, 1:]
    results = eliminate(gram[1:, 1:], ["weights", "inverse_root"], gram[1:, 0])
    return results["weights"], results["inverse_root"]


def _moments(frame: Frame, gp: GP, predictor: Predictor, queries: Any) -> tuple[Array, ...]:
    """Return the mean, the variance, the trend's part of a covariance root, and the noise."""

    def on_shard(shared: Any, queries: Any) -> tuple[Array, ...]:
        frame, gp, predictor, (coefficients, root) = shared

        def on_chunk(X: Points, nearby: Any, noise: Any) -> tuple[Array, ...]:
            projected, variance = predictor.moments(gp.kernel, X, nearby)
            known, basis = prior_mean(gp, frame, X)
            leftover = basis - projected[:, 1:]
            spread = matmul(leftover, root)
            noise = at_points(gp.noise, X) if noise is None else noise
            variance = with_value(variance, jnp.maximum(variance, 0))
            variance += jnp.sum(spread**2, 1) + noise
            return known + projected[:, 0] + matvec(leftover, coefficients), variance, spread, noise

        return scan_rows(on_chunk, queries, predictor.chunk)

    return map_shards(on_shard, (frame, gp, predictor, trend_fit(predictor.gram)), queries)


def _report_queries(frame: Frame, gp: GP, predictor: Predictor, X: Points, noise: Array) -> Array:
    bad = report_noise(noise) | jnp.isnan(predictor.gram[0, 0])
    basis = prior_mean(gp, frame, X)[1]
    if basis.shape[1]:
        outside = eliminate(predictor.gram[1:, 1:], [], basis * jnp.sqrt(predictor.gram[1, 1]))
        bad |= report(
            outside["contradictory"].any(),
            "The data do not determine the trend at a new point: they are too few for its degree, "
            "or a column is constant. Lower the degree.",
        )
    if X.dtype != jnp.float32:
        return bad
    # A posterior that was built in float64 may have weights that cancel beyond float32's reach.
    rough = predictor.share < rank_tolerance(min(predictor.terms, 8), X.dtype)
    rough |= epsilon(X.dtype) * predictor.cancellation(gp.kernel, frame.spread) > MAX_MEAN_ROUNDING
    return bad | report(
        rough, f"The posterior's noise is too small for a prediction in float32. {PRECISION_REMEDY}"
    )


@functools.partial(checked, static=("wanted",))
def _checked_moments(
    frame: Frame, gp: GP, predictor: Predictor, queries: Any, wanted: tuple[str, ...]
) -> list[Array]:
    bad = report_points(gp.kernel, queries[0])
    gp, queries = cast((gp, queries), predictor.gram.dtype)
    mean, variance, _, noise = _moments(frame, gp, predictor, queries)
    bad |= _report_queries(frame, gp, predictor, queries[0], noise)
    bad |= report_unresolved(jnp.isnan(mean).any(), mean.dtype)
    return [poison({"mean": mean, "variance": variance}[name], bad) for name in wanted]


@checked
def _covariance(frame: Frame, gp: GP, predictor: Predictor, queries: Any) -> Array:
    bad = report_points(gp.kernel, queries[0])
    gp, queries = cast((gp, queries), predictor.gram.dtype)
    X, nearby, _ = queries
    _, _, spread, noise = _moments(frame, gp, predictor, queries)
    matrix = symmetrize(predictor.covariance(gp.kernel, X, nearby))
    matrix, _ = repair(matrix, lax.stop_gradient(gp.kernel.diagonal(X)), ROUGHNESS)
    bad |= _report_queries(frame, gp, predictor, X, noise)
    return poison(matrix + symmetrize(gram_of(spread.T)) + diagonal_matrix(noise), bad)


@checked
def _cross_validate(frame: Frame, gp: GP, predictor: Invertible, rows: Rows) -> Marginals:
    gp, rows = cast((gp, rows), predictor.gram.dtype)
    data, bad = to_data(gp, rows, frame)
    solved = predictor.solve(gp.kernel, data.columns)
    coefficients, root = trend_fit(predictor.gram)
    weights = solved[:, 0] - matvec(solved[:, 1:], coefficients)
    own = predictor.precisions(len(rows.y))
    precision = own - jnp.sum(matmul(solved[:, 1:], root) ** 2, 1)
    bad |= jnp.isnan(predictor.gram[0, 0]) | report(
        jnp.any(data.present & ~(precision > 100 * epsilon(own.dtype) * own)),
        "`cross_validate` cannot leave a point out if noise-free data determine it exactly, or if "
        "the trend depends on it alone. Give the model some noise, or lower the trend's degree.",
    )
    variance = 1 / jnp.where(data.present, precision, 1)
    left_out = Marginals(jnp.where(data.present, rows.y, 0) - weights * variance, variance)
    fresh = Marginals(*_moments(frame, gp, predictor, (rows.X, None, rows.noise))[:2])
    return jax.tree.map(
        lambda a, b: poison(jax.lax.select(data.present, a, b), bad), left_out, fresh
    )
