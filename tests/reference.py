"""Textbook formulas and test inputs."""

import collections
import contextlib
import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcond as jc


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@functools.cache
def documented(name):
    """Run the block of docs/extending.md that defines a class, and return the class."""
    page = (pathlib.Path(__file__).parent.parent / "docs/extending.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {"__name__": __name__}
    exec(next(block for block in blocks if f"class {name}(" in block), names)
    return names[name]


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
    """Return the log-likelihood, and the universal kriging mean and covariance."""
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


@contextlib.contextmanager
def compilations():
    """Count the compilations of each function."""
    counts = collections.Counter()

    def listen(event, duration, fun_name=None, **details):
        if event.endswith("backend_compile_duration"):
            counts[fun_name] += 1

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield counts
    jax.monitoring.unregister_event_duration_listener(listen)


def mauna_loa(read_data):
    """Return the model and the data of Rasmussen and Williams (2006), section 5.4.3."""
    table = read_data("co2_monthly_rw.csv").dropna().query("year <= 2003")
    k = jc.kernels
    kernel = k.RBF(67, 66**2) + k.RBF(90, 2.4**2) * k.Periodic(1.3)
    kernel += k.RationalQuadratic(1.2, 0.66**2, alpha=0.78) + k.RBF(1.6 / 12, 0.18**2)
    y = table.iloc[:, -1]
    return jc.GP(kernel, 0.19**2), table["year"] + (table["month"] - 0.5) / 12, y - y.mean()
