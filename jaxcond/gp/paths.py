"""Posterior samples as functions, by Matheron's rule."""

import functools
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcond.errors import checked, poison
from jaxcond.gp.means import Frame, prior_mean
from jaxcond.gp.model import GP, Rows, padded_rows, report_points, to_data
from jaxcond.gp.posterior import Posterior
from jaxcond.gp.prediction import trend_fit
from jaxcond.gp.solvers.base import Invertible
from jaxcond.inputs import as_new_points, cast
from jaxcond.kernels.base import Points
from jaxcond.kernels.spectral import fourier_features
from jaxcond.linalg.products import einsum, matmul
from jaxcond.linalg.rows import scan_rows
from jaxcond.linalg.tuning import block_rows
from jaxcond.module import Module
from jaxcond.precision import in_precision

# Paths that share frequencies share their error too, and separate ones cost more cosines.
MAX_FREQUENCY_SETS = 16


class Waves(Module):
    """Samples from the prior, as sums of sines and cosines."""

    frequencies: Float[Array, "sets waves d"]
    amplitudes: Float[Array, "2 sets waves paths"]
    count: int = eqx.field(static=True)

    def __call__(self, X: Points) -> Float[Array, "n count"]:
        def on_chunk(X: Points) -> Array:
            phase = einsum("nd,swd->snw", X, self.frequencies)
            waves = zip((jnp.cos(phase), jnp.sin(phase)), self.amplitudes, strict=True)
            values = jnp.add(*(einsum("snw,swp->nsp", *each) for each in waves))
            return jax.lax.collapse(values, 1)[:, : self.count]

        return scan_rows(on_chunk, (X,), block_rows(self.frequencies[..., 0].size, at_least=16))


class Paths(Module):
    """Functions drawn from a posterior. Call it on new inputs to get shape (count, m)."""

    frame: Frame
    gp: GP
    prior: Waves
    points: Points
    weights: Float[Array, "n count"]
    coefficients: Float[Array, "p count"]
    names: tuple[Any, ...] | None = eqx.field(static=True)

    def __call__(self, X_new: Any) -> Float[Array, "count m"]:
        X = as_new_points(X_new, self.points.shape[1], self.names)
        return in_precision(_evaluate, self, X, like=self.frame, keep=False)


def sample_paths(key: PRNGKeyArray, post: Posterior, count: int, features: int = 1024) -> Paths:
    """Draw `count` differentiable functions from the posterior.

    Each is a prior sample, approximated by `features` Fourier features for each term of the
    kernel, plus an exact correction through the data. It takes RBF, the Matérns and their sums.
    """
    if min(operator.index(count), operator.index(features)) < 1:
        raise ValueError("`count` and `features` must be at least 1.")
    draw = functools.partial(_draw, count=count, waves=-(-features // 2), names=post.names)
    arguments = key, post.frame, post.gp, post.invertible("sample_paths"), padded_rows(post.rows)
    return in_precision(draw, *arguments, like=post.frame)


@functools.partial(checked, static=("count", "waves", "names"))
def _draw(
    key: PRNGKeyArray,
    frame: Frame,
    gp: GP,
    predictor: Invertible,
    rows: Rows,
    count: int,
    waves: int,
    names: Any,
) -> Paths:
    dtype, keys = predictor.gram.dtype, jax.random.split(key, 3)
    sets = min(count, MAX_FREQUENCY_SETS)
    gp, rows = cast((gp, rows), dtype)
    data, bad = to_data(gp, rows, frame)
    frequencies, scales = fourier_features(keys[0], gp.kernel, (sets, waves), frame.centre)
    normals = jax.random.normal(keys[1], (2, sets, len(scales), -(-count // sets)), dtype)
    prior = Waves(frequencies, normals * scales[None, None, :, None], count)
    noise = jax.random.normal(keys[2], (len(data.X), count), dtype) * jnp.sqrt(data.noise)[:, None]
    residuals = data.columns[:, :1] - prior(data.X - frame.centre[None]) - noise
    basis, root = data.columns[:, 1:], trend_fit(predictor.gram)[1]
    solved = predictor.solve(gp.kernel, jnp.hstack([residuals, basis]))
    coefficients = matmul(matmul(root, root.T), matmul(basis.T, solved[:, :count]))
    weights = solved[:, :count] - matmul(solved[:, count:], coefficients)
    weights = poison(weights, bad | jnp.isnan(predictor.gram[0, 0]))
    return Paths(frame, gp, prior, data.X, weights, coefficients, names)


@checked
def _evaluate(paths: Paths, X: Points) -> Array:
    bad = report_points(paths.gp.kernel, X)
    paths, X = cast((paths, X), paths.weights.dtype)
    kernel = paths.gp.kernel
    known, basis = prior_mean(paths.gp, paths.frame, X)

    def correction(X: Points) -> Array:
        return matmul(kernel.matrix(X, paths.points), paths.weights)

    values = scan_rows(correction, (X,), block_rows(len(paths.points)))
    values += paths.prior(X - paths.frame.centre[None]) + matmul(basis, paths.coefficients)
    return poison(values.T + known[None], bad)
