"""Posterior samples as functions, by Matheron's rule."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcond.boundary import Checked, public
from jaxcond.boundary.module import stackable
from jaxcond.boundary.padding import padded
from jaxcond.gp.centring import about, restored
from jaxcond.gp.means import Frame, prior_mean
from jaxcond.gp.model import GP, check_points, to_data
from jaxcond.gp.posterior import Conditioned, Posterior, check_intact
from jaxcond.gp.prediction import trend_fit
from jaxcond.gp.waves import Waves, draw_prior
from jaxcond.kernels.base import Points
from jaxcond.linalg.products import matmul
from jaxcond.linalg.rows import scan_rows
from jaxcond.linalg.tuning import Block


class Paths(Conditioned):
    """Functions drawn from a posterior. Call it on new inputs to get shape (count, m)."""

    frame: Frame
    gp: GP
    prior: Waves
    points: Points
    weights: Float[Array, "n count"]
    coefficients: Float[Array, "p count"]

    __hash__ = object.__hash__  # `jax.jit` takes only a function that it can hash

    @property
    def anchor(self) -> Array:
        return self.weights

    @stackable
    def __call__(self, X_new: Any) -> Float[Array, "count m"]:
        points, origin = self.as_inputs(X_new), self.frame.origin
        return restored(origin, points, self._evaluate(points.dtype, about(origin, points)).T)

    @public(process=True, pad=padded)
    def _evaluate(self, given: np.dtype, X: Points) -> Checked[Float[Array, "m count"]]:
        def correction(X: Points) -> Array:
            return matmul(self.gp.kernel.matrix(X, self.points), self.weights)

        known, basis = prior_mean(self.gp, self.frame, X)
        values = scan_rows(correction, (X,), Block(len(self.points), X.dtype))
        values += self.prior(X - self.frame.centre) + matmul(basis, self.coefficients)
        status = check_intact(self.weights) + check_points(self.gp.kernel, X, given, self.frame)
        return values + known[:, None], status


@stackable
def sample_paths(key: PRNGKeyArray, post: Posterior, count: int, features: int = 1024) -> Paths:
    """Draw `count` differentiable functions from the posterior.

    Each is a prior sample, approximated by `features` Fourier features for each term of the
    kernel, plus an exact correction through the data. It takes any kernel with a `spectrum`.
    """
    if min(operator.index(count), operator.index(features)) < 1:
        raise ValueError("`count` and `features` must be at least 1.")
    return _draw(key, post.padded(), int(count), -(-int(features) // 2))


@public(process=True)
def _draw(key: PRNGKeyArray, post: Posterior, count: int, waves: int) -> Checked[Paths]:
    frame, gp, dtype, keys = post.frame, post.gp, post.anchor.dtype, jax.random.split(key, 3)
    predictor = post.invertible("sample_paths")
    data, _ = to_data(gp, post.rows, dtype, frame)
    prior = draw_prior(keys[0], gp.kernel, count, waves, frame.centre)
    noise = jax.random.normal(keys[2], (len(data.X), count), dtype) * jnp.sqrt(data.noise)[:, None]
    residuals = data.columns[:, :1] - prior(data.X - frame.centre) - noise
    basis, root = data.columns[:, 1:], trend_fit(post.anchor)[1]
    solved = predictor.solve(gp.kernel, jnp.hstack([residuals, basis]))
    coefficients = matmul(matmul(root, root.T), matmul(basis.T, solved[:, :count]))
    weights = solved[:, :count] - matmul(solved[:, count:], coefficients)
    paths = Paths(frame, gp, prior, data.X, weights, coefficients)
    return paths, check_intact(post.anchor)
