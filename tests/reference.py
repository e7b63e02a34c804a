"""Textbook formulas and test inputs, which share no code with the library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def random_cov(rng, size, batch=(), dtype=np.float64):
    factor = rng.normal(size=(*batch, size, 2 * size + 2))
    return (factor @ factor.swapaxes(-1, -2) / (2 * size + 2)).astype(dtype)


def conditional(mean, cov, observed, values, xp=np):
    observed = np.asarray(observed, int)
    rest = np.setdiff1d(np.arange(mean.shape[-1]), observed)
    cross = cov[..., observed[:, None], rest]
    gain = xp.linalg.solve(cov[..., observed[:, None], observed], cross).swapaxes(-1, -2)
    shift = (gain @ (values - mean[..., observed])[..., None])[..., 0]
    return mean[..., rest] + shift, cov[..., rest[:, None], rest] - gain @ cross


def log_normal(mean, cov, x, xp=np):
    residual = x - mean
    quadratic = (residual * xp.linalg.solve(cov, residual[..., None])[..., 0]).sum(-1)
    return -(quadratic + xp.linalg.slogdet(cov)[1] + x.shape[-1] * float(np.log(2 * np.pi))) / 2


def imputed(mean, cov, row):
    """Return one row's completed mean, its covariance and its log-density."""
    seen = ~np.isnan(row)
    filled, spread = row.copy(), np.zeros_like(cov)
    filled[~seen], spread[np.ix_(~seen, ~seen)] = conditional(
        mean, cov, np.flatnonzero(seen), row[seen]
    )
    return filled, spread, log_normal(mean[seen], cov[np.ix_(seen, seen)], row[seen])


def gp_posterior(gram, cross, prior, y, basis=None, new_basis=None):
    """Return the log-likelihood, and the mean and covariance at new points, by universal kriging."""
    inverse = jnp.linalg.inv(gram)
    score = log_normal(0, gram, y, jnp)
    mean, cov = cross @ inverse @ y, prior - cross @ inverse @ cross.T
    if basis is None:
        return score, mean, cov
    information = basis.T @ inverse @ basis
    coefficients = jnp.linalg.solve(information, basis.T @ inverse @ y)
    leftover = new_basis - cross @ inverse @ basis
    score += (coefficients @ information @ coefficients + basis.shape[1] * np.log(2 * np.pi)) / 2
    score += (jnp.linalg.slogdet(basis.T @ basis)[1] - jnp.linalg.slogdet(information)[1]) / 2
    spread = leftover @ jnp.linalg.solve(information, leftover.T)
    return score, mean + leftover @ coefficients, cov + spread


def assert_close(actual, expected, dtype=np.float64, tolerance=None):
    """Compare pytrees, relative to each leaf's largest entry."""
    tolerance = tolerance or (1e-9 if dtype == np.float64 else 3e-4)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        scale = np.max(np.abs(e), initial=0) or 1
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * scale, equal_nan=False)
