"""A different pattern of gaps in every row."""

import resource
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxcond as jc
from bench import plain
from bench.harness import compare, installed, jitted, random_cov


def gappy(rows, size, rate):
    rng = np.random.default_rng(0)
    cov = random_cov(rng, size)
    complete = rng.normal(size=(rows, size)) @ np.linalg.cholesky(cov).T
    return cov, complete, np.where(rng.random((rows, size)) < rate, np.nan, complete)


def _race(settings, job, cases, ours, formula, wrap=lambda f: f):
    def mapped(chunk):
        return lambda cov, mean, x: jax.lax.map(
            lambda row: formula(mean, cov, row), x, batch_size=chunk
        )

    for size, rate in cases:
        rows = settings.pick(cpu=640_000 // size, small=500, accelerator=2**28 // size**2)
        cov, _, x = gappy(rows, size, rate)
        args = settings.put(cov, np.zeros(size), x)
        peers = {"padded, vmap": jitted(wrap(mapped(rows)), *args)}
        if settings.scale != "accelerator":
            peers["padded, lax.map"] = jitted(wrap(mapped(64)), *args)
        name = f"{job}, D={size}, {rate:.0%} missing, {rows:,} rows"
        compare(name, jitted(wrap(ours), *args), peers, settings.tolerance, rounds=5)


def _cases(settings):
    rates = [(size, rate) for size in (32, 128) for rate in (0.01, 0.1, 0.3, 0.5, 0.9)]
    return settings.pick(
        cpu=[*rates, (64, 0.5)], small=[(8, 0.1)], accelerator=[(32, 0.1), (64, 0.1), (64, 0.5)]
    )


def _density(cov, mean, x):
    return jc.log_density(jc.Gaussian(mean, cov), x, ~jnp.isnan(x))


def impute(settings):
    def ours(cov, mean, x):
        return jc.impute(jc.Gaussian(mean, cov), x).mean

    _race(settings, "impute", _cases(settings), ours, plain.impute)


def masked(settings):
    cases = settings.pick(cpu=[(32, 0.1), (32, 0.5), (128, 0.1), (128, 0.5)], small=[(8, 0.1)])
    _race(settings, "masked density", cases, _density, plain.masked_density)


def masked_gradient(settings):
    def summed(function):
        return jax.grad(lambda *args: function(*args).sum())

    cases = settings.pick(cpu=[(32, 0.1), (32, 0.5)], small=[(8, 0.1)])
    _race(settings, "its gradient", cases, _density, plain.masked_density, summed)


def _fit_and_impute(x):
    return np.asarray(jc.impute(jc.fit_gaussian(x, progress=False).model, x).mean)


def imputer(settings):
    if not installed("sklearn"):
        return
    from sklearn.impute import IterativeImputer

    _, complete, x = gappy(settings.pick(cpu=100_000, small=500), 32, 0.1)

    def error(filled):
        return f"RMSE {np.sqrt(np.mean((filled - complete)[np.isnan(x)] ** 2)):.4f}"

    peers = {"IterativeImputer": lambda: IterativeImputer().fit_transform(x)}
    compare(
        f"fit and impute, {len(x):,} × 32",
        lambda: _fit_and_impute(x),
        peers,
        describe=error,
        rounds=1,
    )


def factor_fit(settings):
    """Ten factors against a full covariance, and then with four times the columns."""
    rows, size = settings.pick(cpu=(5000, 500), small=(200, 12))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 10)) @ rng.normal(size=(10, 4 * size))
    x += rng.normal(size=x.shape) * rng.uniform(0.5, 2, 4 * size)
    x[rng.random(x.shape) < 0.1] = np.nan

    def fit(columns, rank):
        return lambda: jc.fit_gaussian(x[:, :columns], rank, progress=False)

    def summary(fit):
        return f"log-likelihood {fit.log_likelihood:.2f} in {len(fit.history)} steps"

    for columns, peers in (
        (size, {"full covariance": fit(size, None)}),
        (4 * size, {f"rank 10, D={size}": fit(size, 10)}),
    ):
        name = f"fit of rank 10, {rows:,} × {columns:,}, 10% missing"
        compare(name, fit(columns, 10), peers, describe=summary, rounds=1)


def long_table(settings):
    """Run this job alone: it reports the growth of the process's peak memory."""
    rows = settings.pick(cpu=100_000, small=200)
    block = gappy(rows, 64, 0.1)[2]
    _fit_and_impute(block)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for x in block, np.tile(block, (10, 1)):
        _fit_and_impute(x)
        start = time.perf_counter()
        _fit_and_impute(x)
        print(f"fit and impute, {len(x):,} × 64: {time.perf_counter() - start:.1f} s")
    growth = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    print(f"peak memory grew by {growth / x.nbytes:.1f}× the table, which is included")


JOBS = [impute, masked, masked_gradient, imputer, factor_fit, long_table]
