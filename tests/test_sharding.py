"""Rows spread over four devices give the same results, and are never gathered."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxcond as jc
from jaxcond import kernels, solvers
from tests.reference import assert_close, random_cov, slow

ROWS = 4 * 1100
RNG = np.random.default_rng(0)
COV, COVS = random_cov(RNG, 6), random_cov(RNG, 6, (ROWS,))
TABLE = RNG.normal(size=(ROWS, 6))
GAPPY = np.where(RNG.random(TABLE.shape) < 0.2, np.nan, TABLE)
X, Y = TABLE[:, :2], np.sin(TABLE[:, 0]) + 0.1 * TABLE[:, 2]
GP = jc.GP(kernels.Matern32(), 0.1)


def likelihood(solver):
    gp = jc.prepare(jc.GP(GP.kernel, 0.1, solver=solver), X)

    def score(kernel, X, y):
        return jc.log_marginal_likelihood(jc.GP(kernel, 0.1, solver=gp.solver), X, y)

    return lambda X, y: jax.value_and_grad(score)(gp.kernel, X, y), X, Y


def prediction():
    post = jc.posterior(GP, X[:40], Y[:40])
    return lambda X: (jc.predict(post, X).mean, jc.predict(post, X).variance), X


def masked_density(cov, x):
    return jc.log_density(jc.Gaussian(0, cov), x, ~jnp.isnan(x)).sum()


def kalman_step(cov, x):
    prior = jc.affine(jc.Gaussian(x, cov), COV, noise=0.1)
    posterior = jc.observe(prior, COV[:2], x[:2], 1e-3)
    return posterior, jc.kl_divergence(posterior, prior)


JOBS = {
    "condition": lambda: (
        jax.vmap(lambda c, x: jc.condition(jc.Gaussian(x, c), [4, 1], x[:2] + 1)),
        COVS,
        TABLE,
    ),
    "log_density": lambda: (
        jax.value_and_grad(lambda c, x: jc.log_density(jc.Gaussian(0, c), x).sum()),
        COVS,
        TABLE,
    ),
    "shared": lambda: (lambda x: jc.condition(jc.Gaussian(0, COV), [4, 1], x[:, :2]).mean, TABLE),
    "impute": lambda: (lambda x: jc.impute(jc.Gaussian(0, COV), x).mean, GAPPY),
    "masked": lambda: (lambda x: jax.value_and_grad(masked_density)(COV, x), GAPPY),
    "low_rank": lambda: (
        lambda x: jc.impute(jc.Gaussian(0, jc.LowRank(COV[:, :2], 1)), x).mean,
        GAPPY,
    ),
    "predict": prediction,
    "fit": lambda: (
        jax.vmap(lambda x, y: jc.fit(GP, x, y, starts=1).log_likelihood),
        X[:160, 0].reshape(8, 20),
        Y[:160].reshape(8, 20),
    ),
    "vecchia": lambda: likelihood(solvers.Vecchia(5)),
    "inducing": lambda: likelihood(solvers.Inducing(16)),
    "kalman": lambda: (jax.vmap(kalman_step), COVS, TABLE),
}
MODES = ["explicit", "auto", "explicit, active", "auto, active"]


@contextlib.contextmanager
def spread(mode, *arrays):
    kind = AxisType.Auto if "auto" in mode else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh) if "active" in mode else contextlib.nullcontext():
        yield [jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows"))) for x in arrays]


def cases():
    for number, job in enumerate(JOBS):
        for mode in MODES:
            yield (job, mode) if mode == MODES[number % 4] else slow(job, mode)


@pytest.mark.parametrize(("job", "mode"), list(cases()))
@pytest.mark.costly
def test_same_results_without_a_gather(job, mode):
    function, *arrays = JOBS[job]()
    expected = jax.jit(function)(*arrays)
    with spread(mode, *arrays) as sharded:
        compiled = jax.jit(function).lower(*sharded).compile()
        assert_close(compiled(*sharded), expected, tolerance=1e-7)
    assert not re.search(r"all-gather|all-to-all", compiled.as_text())


@pytest.mark.parametrize("mode", [MODES[0], *map(slow, MODES[1:])])
@pytest.mark.parametrize("rank", [None, slow(2)])
def test_fit_gaussian(mode, rank):
    expected = jc.fit_gaussian(GAPPY[:400], rank)
    with spread(mode, GAPPY[:400]) as (table,):
        fit = jc.fit_gaussian(table, rank)
    assert_close(
        (fit.log_likelihood, fit.model.mean),
        (expected.log_likelihood, expected.model.mean),
        tolerance=1e-3,
    )
