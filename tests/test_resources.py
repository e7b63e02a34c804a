"""A long-lived process: eager calls on ever new sizes, and results that cannot fit."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcond as jc
from jaxcond.boundary import resources
from jaxcond.gp.solvers import exact
from tests.reference import assert_close, compilations, imputed, random_cov, slow
from tests.test_project import run

pytestmark = pytest.mark.usefixtures("x64_off")

KEY = jax.random.key(0)
COV = random_cov(np.random.default_rng(0), 3)
G = jc.Gaussian(np.arange(3), COV)
MODEL = jc.GP(jc.kernels.Matern32(), 0.1)


def post():
    return jc.posterior(MODEL, np.arange(5), np.arange(5) % 2)


def own(x):
    """Return a Gaussian with a covariance for each row."""
    return jc.Gaussian(x, COV * (1 + np.asarray(x)[:, :1, None] ** 2))


# Each gives one answer for each row, which does not depend on later rows.
BY_ROW = {
    "impute": lambda x: jc.impute(G, np.where(np.asarray(x) > 1, np.nan, x)).variance,
    "log_density": lambda x: jc.log_density(G, x),
    "condition": lambda x: jc.condition(own(x), [1], np.asarray(x)[:, :1]).cov,
    "shared": lambda x: jc.condition(G, [0, 1], np.asarray(x)[:, :2]).variance,
    "leave_one_out": lambda x: jc.leave_one_out(G, x).mean,
    "marginal": lambda x: jc.marginal(own(x), [2, 0]).cov,
    "affine": lambda x: jc.affine(G, np.asarray(x)[:, None], noise=1).variance,
    "observe": lambda x: jc.observe(G, np.eye(3), x, own(x).cov).mean,
    "kl_divergence": lambda x: jc.kl_divergence(own(x), G),
    "precision": lambda x: own(x).precision,
    "blocks": lambda x: jc.block_inverse(jc.partition(own(x).cov, [0])).uu,
    "samples": lambda x: jc.sample(KEY, G, len(x)),
    "sample": lambda x: jc.sample(KEY, jc.impute(G, np.where(np.asarray(x) > 0, np.nan, x))),
    "kernel": lambda x: MODEL.kernel(x)[:, 0],
    "predict": lambda x: jc.predict(post(), np.asarray(x)[:, 0]).cov[:, 0],
    "paths": lambda x: jc.sample_paths(KEY, post(), 2, 8)(np.asarray(x)[:, 0]).T,
}


@pytest.mark.parametrize("function", BY_ROW)
def test_nearby_lengths_share_their_compiled_code(function, rng):
    call, table = BY_ROW[function], rng.normal(size=(64, 3))
    expected = call(table)
    with compilations() as counts:
        for rows in 33, 47, 63:
            assert_close(call(table[:rows]), expected[:rows])
    assert not counts


@pytest.mark.parametrize("solver", [jc.solvers.Vecchia(3), slow(jc.solvers.Inducing(4))], ids=repr)
def test_approximate_solvers_share_theirs_too(solver, rng):
    def answers(rows):
        gp, (X, y) = MODEL.replace(solver=solver), table[:rows].T
        return jc.log_marginal_likelihood(gp, X, y), jc.predict(jc.posterior(gp, X, y), [0]).mean

    table = rng.normal(size=(64, 2))
    answers(64)
    with compilations() as counts:
        padded = answers(47)
    assert not counts
    gp = jc.prepare(MODEL.replace(solver=solver), *table[:47].T)
    traced = jax.jit(jc.log_marginal_likelihood)(gp, *table[:47].T)
    assert_close(padded[0], traced, np.float32)


def test_jax_arrays_and_several_batch_axes_are_padded(rng):
    values = rng.normal(size=(8, 16, 2)).astype(np.float32)
    expected = jc.condition(G, [0, 1], jax.device_put(values))
    expected = np.asarray(expected.mean), np.asarray(expected.variance)
    with compilations() as counts:
        rest = jc.condition(G, [0, 1], jax.device_put(values[:5, :11]))
        assert isinstance(rest.mean, jax.Array)
        assert_close((rest.mean, rest.variance), [x[:5, :11] for x in expected], np.float32)
    assert not counts
    assert rest.cov.shape == (1, 1)


def test_padding_changes_no_sample_and_no_message():
    g = jc.Gaussian(np.zeros((5, 3), np.float32), COV.astype(np.float32))
    assert_close(jc.sample(KEY, g, 3), jax.jit(jc.sample, static_argnums=2)(KEY, g, 3), np.float32)
    with pytest.raises(ValueError, match=r"has shape \(5, 2\)"):
        jc.log_density(G, np.zeros((5, 2)))
    with pytest.raises(ValueError, match=r"\(6,\) of `x` does not broadcast with \(5,\)"):
        jc.log_density(g, np.zeros((6, 3)))
    with pytest.raises(ValueError, match=r"batch member \[4\]"):
        jc.log_density(G, np.array([0, 0, 0, 0, np.nan])[:, None] * np.ones(3))


@pytest.mark.slow
def test_two_thousand_lengths_take_a_few_compilations(rng):
    table = np.where(rng.random((2000, 3)) < 0.2, np.nan, rng.normal(size=(2000, 3)))
    with compilations() as counts:
        last = [jc.impute(G, table[:rows]).mean[-1] for rows in range(1, 2001)]
    assert counts.total() <= 12
    assert_close(np.array(last), np.array([imputed(G.mean, COV, row)[0] for row in table]))


@pytest.mark.skipif(not pathlib.Path("/proc/self/maps").exists(), reason="only Linux limits maps")
def test_programs_are_dropped_before_the_memory_maps_run_out():
    code = """
import pathlib, numpy as np, jaxcond as jc
from jaxcond.boundary import resources
maps = lambda: pathlib.Path("/proc/self/maps").read_text().count("\\n")
entropy = lambda size: jc.entropy(jc.Gaussian(0, np.eye(size)))
entropy(2); start = maps(); entropy(3); each = maps() - start
limit = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
resources.MAX_SHARE_OF_MAPS = (start + 2.5 * each) / limit
for size in range(4, 14):
    assert np.isclose(entropy(size), size * np.log(2 * np.pi * np.e) / 2)
print((maps() - start) / each)
"""
    assert float(run("-c", code)) < 6


def test_what_cannot_fit_is_refused_and_a_part_of_it_is_not():
    points = np.linspace(0, 4, 2_000_000)
    prediction = jc.predict(post(), points)
    for call in (
        lambda: prediction.cov,
        lambda: jc.sample(KEY, prediction),
        lambda: jc.sample(KEY, G, 10**13),
        lambda: MODEL.kernel(points),
        lambda: jc.Gaussian(0, jc.LowRank(points[:, None], 1)).cov,
    ):
        with pytest.raises(ValueError, match=r"needs .* GB.*`sample_paths`"):
            call()
    part, expected = jc.marginal(prediction, [-1, 5]), jc.predict(post(), points[[-1, 5]])
    assert_close((part.mean, part.cov), (expected.mean, expected.cov))
    traced = jax.jit(lambda at: jc.marginal(jc.predict(post(), points[::1000]), at).variance)
    assert_close(traced(jnp.array([0])), jc.predict(post(), [0]).variance, np.float32)


def test_scratch_and_the_device_count_too(monkeypatch):
    monkeypatch.setattr(resources, "memory", lambda: 10**7)
    wide = jc.Gaussian(0, jc.LowRank(np.ones((2001, 1)), 1))
    with pytest.raises(ValueError, match="This call needs"):
        jc.kl_divergence(wide, wide)
    monkeypatch.setattr(exact, "memory", lambda: 10**8)
    with pytest.raises(ValueError, match="max_bytes=100,000,000"):
        jc.posterior(jc.GP(jc.kernels.RBF()), np.zeros(3000), np.zeros(3000))


def test_the_exact_solver_counts_the_working_dtype():
    gp = MODEL.replace(solver=jc.solvers.Exact(max_bytes=7 * 40**2 * 6))
    with pytest.raises(ValueError, match="max_bytes"):
        jc.posterior(gp, np.arange(40, dtype=np.float32), np.zeros(40))
    with jc.working_dtype("float32"):
        assert np.isfinite(jc.log_marginal_likelihood(gp, np.arange(40), np.zeros(40)))
