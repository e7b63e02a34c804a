"""With a fixed key, a sample is continuous in the covariance, and still has that covariance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxcond as jc
from jaxcond.linalg.smooth_root import smooth_root
from tests.reference import assert_close, random_cov, slow

KEY = jax.random.key(0)
POINTS = np.linspace(0, 10, 30)


def rbf(lengthscale, points=POINTS):
    return jnp.exp(-((points[:, None] - points[None]) ** 2) / (2 * lengthscale**2))


def prior(lengthscale):
    return jc.Gaussian(0, rbf(lengthscale))


def conditional(lengthscale):
    return jc.condition(prior(lengthscale), [0, 9, 29], jnp.zeros(3))


def imputed(lengthscale):
    return jc.impute(prior(lengthscale), np.where(np.arange(30) % 14, np.nan, 0))


def predicted(lengthscale):
    gp = jc.GP(jc.kernels.RBF(lengthscale), 1e-4)
    return jc.predict(jc.posterior(gp, np.linspace(0.1, 9.9, 7), np.zeros(7)), POINTS)


def low_rank(lengthscale):
    """Conditioning takes another route once the noise is small beside the factors."""
    noise = jnp.where(jnp.arange(30) < 2, jnp.exp(-8 * lengthscale), 0.1)
    return jc.condition(
        jc.Gaussian(0, jc.LowRank(rbf(3.0)[:, ::8], noise)), [0, 1, 5], jnp.zeros(3)
    )


@pytest.mark.parametrize("build", [prior, predicted, low_rank, slow(conditional), slow(imputed)])
def test_small_steps_in_the_lengthscale_move_a_sample_little(build, dtype):
    def standardised(lengthscale):
        gaussian = build(lengthscale)
        return jc.sample(KEY, gaussian), jnp.sqrt(gaussian.variance)

    lengthscales = jnp.arange(0.3, 2.5, 0.001, dtype=dtype)
    with jc.working_dtype("float64"):
        draws, deviations = jax.jit(lambda x: jax.lax.map(standardised, x))(lengthscales)
    assert np.all(abs(np.diff(draws, axis=0)) <= 0.05 * deviations[1:])


@pytest.mark.costly
def test_eager_samples_are_the_traced_ones(x64_off):
    covs = np.exp(-((POINTS[:, None] - POINTS) ** 2) / np.array([0.1, 1, 5])[:, None, None])
    eager = jc.sample(KEY, jc.Gaussian(0, covs), (5, 3))
    with jax.enable_x64(True):
        normals = jax.random.normal(KEY, eager.shape, np.float32)
        roots = smooth_root(jnp.asarray(covs))[0]
    assert_close(eager, np.einsum("bij,stbj->stbi", roots, normals), tolerance=1e-6)


@pytest.mark.parametrize("rank", [1, 4, 30])
def test_the_root_is_exact(rng, rank, dtype):
    units = 10.0 ** rng.uniform(-4, 4, 30)
    factor = rng.normal(size=(30, rank))
    correlations = np.stack([factor @ factor.T / rank, np.asarray(rbf(np.float64(1.5)), float)])
    root, fault = jax.jit(smooth_root)(jnp.asarray(correlations * np.outer(units, units), dtype))
    root = np.asarray(root, float) / units[:, None]
    assert not fault.any()
    assert_close(root @ root.mT, correlations, tolerance=300 * np.finfo(dtype).eps)
    outside = root[0] - factor @ np.linalg.lstsq(factor, root[0])[0]
    assert abs(outside).max() < 1000 * np.finfo(dtype).eps


def test_a_regular_member_keeps_its_cholesky_factor_beside_a_singular_one(rng):
    covs = np.stack([random_cov(rng, 4), np.ones((4, 4))])
    assert_close(jax.jit(smooth_root)(covs)[0][0], np.linalg.cholesky(covs[0]))


def test_a_tiny_variance_is_kept():
    g = jc.Gaussian(0, [[1, 1 - 1e-13], [1 - 1e-13, 1]])
    assert np.std(jc.sample(KEY, g, 4000) @ np.array([1, -1])) == pytest.approx(
        2e-13**0.5, rel=0.05
    )


@pytest.mark.parametrize("lengthscale", [0.5, 0.8, 2.0])
@pytest.mark.costly
def test_derivatives_are_those_of_the_sample(lengthscale):
    draw = jax.jit(lambda lengthscale: jc.sample(KEY, prior(lengthscale)))
    step = 2e-3
    low, high = draw(lengthscale - step), draw(lengthscale + step)
    assert_close(jax.jacrev(draw)(lengthscale), (high - low) / (2 * step), tolerance=1e-2)


@pytest.mark.slow
def test_second_derivatives_at_a_singular_covariance(rng):
    def total(factor):
        return jnp.sin(jc.sample(KEY, jc.Gaussian(0, factor @ factor.T))).sum()

    check_grads(jax.jit(total), (rng.normal(size=(5, 2)),), 2, eps=1e-3, atol=1e-3, rtol=1e-3)
