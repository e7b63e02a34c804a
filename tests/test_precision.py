"""With x64 off, float64 on the host is used in full, and what float32 cannot do is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcond as jc
from jaxcond import kernels, solvers
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("x64_off")

# Singular in float32: the second coordinate is the first plus a noise of this variance.
THIN = 1e-9
COV = np.array([[1, 1], [1, 1 + THIN]])
G = jc.Gaussian(np.zeros(2), COV)
ENTROPY = np.log(2 * np.pi * np.e) + np.log(THIN) / 2
SECONDS, WAVE = 1_700_000_000 + 60 * np.arange(40), np.sin(np.arange(40) / 4)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: jc.impute(G, [1, np.nan]).variance[1], THIN),
        (lambda: jc.impute(G, [1, np.nan]).cov[1, 1], THIN),
        (lambda: jc.observe(G, [1, 0], [1]).variance[1], THIN),
        (lambda: jc.affine(G, [1, -1]).variance[0], THIN),
        (lambda: jc.schur_complement(COV, [0])[0, 0], THIN),
        (lambda: G.precision[1, 1], 1 / THIN),
        (lambda: jc.entropy(G), ENTROPY),
        (lambda: jc.log_density(G.factored(), [0, 0]), 1 - ENTROPY),
        (lambda: jc.kl_divergence(G, jc.Gaussian([0, THIN**0.5], COV)), 0.5),
        (lambda: jc.mutual_information(G, 0, 1), -np.log(THIN) / 2),
    ],
)
def test_a_host_model_keeps_its_digits(function, expected):
    result = function()
    assert result.dtype == np.float64
    assert result == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.costly
def test_samples_keep_their_digits_and_their_key():
    key = jax.random.key(0)
    draws = jc.sample(key, jc.impute(G, [0, np.nan]), 4000)
    assert draws[:, 1].var() == pytest.approx(THIN, rel=0.1, abs=0)
    wide = jc.Gaussian(np.zeros(2), COV + np.eye(2))
    assert_close(jc.sample(key, wide), jax.jit(jc.sample)(key, wide), np.float32)


def test_an_imputed_mean_does_not_contradict_its_own_data():
    rows = np.column_stack([np.linspace(1, 2, 30), np.full(30, np.nan)])
    filled = jc.impute(jc.Gaussian(np.zeros(2), np.eye(2)), rows)
    assert_close(jc.log_density(filled, np.nan_to_num(rows)), np.full(30, -0.918939), np.float32)


def test_integer_times_on_the_device_are_exact_and_float32_ones_are_refused():
    gp = jc.GP(kernels.RBF(300.0), 0.01)
    expected = jc.log_marginal_likelihood(gp, SECONDS - SECONDS[0], WAVE)
    assert_close(jc.log_marginal_likelihood(gp, jnp.asarray(SECONDS), WAVE), expected)
    assert_close(jax.jit(jc.log_marginal_likelihood)(gp, SECONDS, WAVE), expected, tolerance=1e-6)
    with pytest.raises(ValueError, match="inputs are rounded"):
        jc.log_marginal_likelihood(gp, SECONDS.astype(np.float32), WAVE)
    with pytest.raises(ValueError, match="inputs are rounded"):
        jc.predict(jc.posterior(gp, SECONDS, WAVE), SECONDS.astype(np.float32))
    walk = jc.GP(kernels.Brownian(1e-3, origin=1.7e9 - 60), 0.01)
    assert np.isnan(jax.jit(jc.log_marginal_likelihood)(walk, SECONDS.astype(float), WAVE))


@pytest.mark.parametrize(
    ("noise", "scatter", "solver", "usable"),
    [
        (1e-2, 0.1, None, True),
        (1e-8, 1e-4, None, False),
        (3e-6, 0.3, None, False),
        (1e-8, 1e-4, solvers.Vecchia(), False),
    ],
)
def test_a_posterior_under_jit_is_right_and_one_that_was_rounded_is_right_or_refused(
    noise, scatter, solver, usable, rng
):
    x, new = np.linspace(0, 10, 50), np.array([3.0, 5, 7])
    gp = jc.GP(kernels.RBF(2.0), noise, solver=solver)
    post = jc.posterior(gp, x, np.sin(x) + scatter * rng.normal(size=50))
    mean, expected = jax.jit(lambda post: jc.predict(post, new).mean), jc.predict(post, new).mean
    assert_close(mean(post), expected, tolerance=1e-6)
    rounded = jax.device_get(post)  # `jit` rounds NumPy arrays
    if usable:
        assert_close(jc.explain(mean)(rounded), expected, np.float32)
    else:
        assert np.isnan(mean(rounded)).all()
        with pytest.raises(ValueError, match="too small for a prediction in float32"):
            jc.explain(mean)(rounded)


def test_a_float32_gradient_on_tight_clusters(rng):
    X = (rng.choice([-6, 6], (300, 3)) + 0.1 * rng.normal(size=(300, 3))).astype(np.float32)
    y = (np.sin(X.sum(1)) + 0.05 * rng.normal(size=300)).astype(np.float32)
    squared = np.sum((X[:, None].astype(float) - X[None]) ** 2, -1)
    inverse = np.linalg.inv(np.exp(-squared / 2) + 1e-3 * np.eye(300))
    by_entry = np.outer(inverse @ y, inverse @ y) - inverse
    with jc.working_dtype("float32"):
        slope = jax.grad(lambda k: jc.log_marginal_likelihood(jc.GP(k, 1e-3), X, y))(kernels.RBF())
    expected = np.sum(by_entry * squared * np.exp(-squared / 2)) / 2
    assert slope.lengthscale == pytest.approx(expected, rel=3e-3)


@pytest.mark.costly
def test_inducing_points_that_float32_cannot_tell_apart_are_refused_at_low_noise():
    x = np.linspace(0, 5, 300, dtype=np.float32)
    with jc.working_dtype("float32"), pytest.raises(ValueError, match="too small for float32"):
        jc.log_marginal_likelihood(jc.GP(kernels.RBF(), 3e-4, solver=solvers.Inducing(100)), x, x)
