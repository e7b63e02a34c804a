"""The formulas that a JAX user would write, in their best form."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

LOG_2PI = float(np.log(2 * np.pi))


def condition(mean, cov, values):
    count = values.shape[-1]
    lower = jnp.linalg.cholesky(cov[:count, :count])
    cross = solve_triangular(lower, cov[:count, count:], lower=True)
    whitened = solve_triangular(lower, values - mean[:count], lower=True)
    return mean[count:] + whitened @ cross, cov[count:, count:] - cross.T @ cross


def _padded(mean, cov, x):
    seen = ~jnp.isnan(x)
    lower = jnp.linalg.cholesky(
        jnp.where(seen[:, None] & seen, cov, jnp.eye(len(x), dtype=x.dtype))
    )
    return seen, lower, jnp.where(seen, x, mean) - mean


def impute(mean, cov, x):
    seen, lower, residual = _padded(mean, cov, x)
    return jnp.where(seen, x, mean + cov @ cho_solve((lower, True), residual))


def masked_density(mean, cov, x):
    seen, lower, residual = _padded(mean, cov, x)
    whitened = solve_triangular(lower, residual, lower=True)
    return -(whitened @ whitened + LOG_2PI * seen.sum()) / 2 - jnp.log(jnp.diag(lower)).sum()


def observe(mean, cov, matrix, values, noise):
    lower = jnp.linalg.cholesky(
        matrix @ cov @ matrix.T + noise * jnp.eye(len(matrix), dtype=cov.dtype)
    )
    cross = solve_triangular(lower, matrix @ cov, lower=True)
    return mean + solve_triangular(
        lower, values - matrix @ mean, lower=True
    ) @ cross, cov - cross.T @ cross


def inverse(cov):
    return cho_solve((jnp.linalg.cholesky(cov), True), jnp.eye(len(cov), dtype=cov.dtype))


def log_determinant(cov):
    return 2 * jnp.log(jnp.diag(jnp.linalg.cholesky(cov))).sum()


def leave_one_out(mean, cov, x):
    precision = inverse(cov)
    return x - precision @ (x - mean) / jnp.diag(precision), 1 / jnp.diag(precision)


def kl_divergence(mean, cov, other_mean, other_cov):
    lower, other = jnp.linalg.cholesky(cov), jnp.linalg.cholesky(other_cov)
    whitened = solve_triangular(other, jnp.column_stack([lower, mean - other_mean]), lower=True)
    return (jnp.sum(whitened**2) - len(mean)) / 2 + jnp.log(jnp.diag(other) / jnp.diag(lower)).sum()


def rbf(lengthscale, variance, X1, X2):
    a, b = X1 / lengthscale, X2 / lengthscale
    squared = jnp.sum(a**2, 1)[:, None] + jnp.sum(b**2, 1) - 2 * a @ b.T
    return variance * jnp.exp(-squared / 2)


def gp_likelihood(lengthscale, variance, noise, X, y):
    cov = rbf(lengthscale, variance, X, X) + noise * jnp.eye(len(X), dtype=X.dtype)
    return jax.scipy.stats.multivariate_normal.logpdf(y, jnp.zeros_like(y), cov)


def matern32_by_scan(lengthscale, variance, noise, t, y):
    """Return the log-likelihood from a sequential Kalman filter."""
    prior = variance * jnp.eye(2, dtype=t.dtype)

    def step(state, point):
        (mean, cov), (gap, value) = state, point
        transition = jnp.exp(-gap) * jnp.array([[1 + gap, gap], [-gap, 1 - gap]])
        mean, cov = transition @ mean, transition @ (cov - prior) @ transition.T + prior
        spread, surprise = cov[0, 0] + noise, value - mean[0]
        state = mean + cov[0] * surprise / spread, cov - jnp.outer(cov[0], cov[0]) / spread
        return state, -(surprise**2 / spread + jnp.log(spread) + LOG_2PI) / 2

    gaps = jnp.diff(t, prepend=t[0]) * 3**0.5 / lengthscale
    return jax.lax.scan(step, (jnp.zeros(2, t.dtype), prior), (gaps, y))[1].sum()
