"""A different pattern of gaps in every row."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcond as jc
from tests.reference import assert_close, imputed, log_normal, random_cov, slow

NAN = np.nan


def with_gaps(rng, x):
    """Rows range from complete to empty."""
    return np.where(rng.random(x.shape) < np.linspace(0, 1, len(x))[:, None], NAN, x)


def test_small_example_compiles_once(dtype):
    cov = np.array([[1, 0.5], [0.5, 1]], dtype)
    x = np.array([[1, NAN], [NAN, 2], [NAN, NAN], [1, 2]], dtype)

    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def everything(cov, x):
        def score(cov, x):
            return jc.log_density(jc.Gaussian(0, cov), x, ~jnp.isnan(x))

        filled = jc.impute(jc.Gaussian(0, cov), x)
        slopes = jax.grad(lambda *args: score(*args).sum(), (0, 1))(cov, x)
        return filled.mean, filled.variance, score(cov, x), slopes

    everything(cov, x[::-1])
    mean, variance, scores, slopes = everything(cov, x)
    assert_close(mean, np.array([[1, 0.5], [1, 2], [0, 0], [1, 2]]), dtype)
    assert_close(variance, np.array([[0, 0.75], [0.75, 0], [1, 1], [0, 0]]), dtype)
    assert_close(
        scores[:3], np.array([-1, -4, 0]) / 2 - np.log(2 * np.pi) / 2 * np.array([1, 1, 0]), dtype
    )
    assert all(np.isfinite(slope).all() for slope in slopes)


@pytest.mark.parametrize(
    ("form", "size"), [("dense", 12), ("low_rank", 12), ("one_a_row", 6), slow("precision", 70)]
)
def test_every_pattern_matches_conditioning(form, size, rng):
    rows = 1031
    factor, mean = rng.normal(size=(size, 3)), rng.normal(size=size)
    cov = factor @ factor.T + np.eye(size)
    covs = random_cov(rng, size, (rows,)) if form == "one_a_row" else [cov] * rows
    forms = {"low_rank": jc.LowRank(factor, 1), "precision": jc.Precision(np.linalg.inv(cov))}
    g = jc.Gaussian(mean, (forms | {"dense": cov}).get(form, covs))
    x = with_gaps(rng, rng.normal(size=(rows, size)))
    expected = [imputed(mean, cov, row) for cov, row in zip(covs, x, strict=True)]
    filled, spread, scores = map(np.stack, zip(*expected, strict=True))
    result = jc.impute(g, x)
    assert_close((result.mean, result.variance), (filled, np.einsum("nii->ni", spread)))
    assert_close(jc.log_density(g, x, ~np.isnan(x)), scores)
    np.testing.assert_array_equal(np.asarray(result.mean)[~np.isnan(x)], x[~np.isnan(x)])


@pytest.mark.costly
def test_gradient_for_a_shared_covariance(rng):
    cov, x = random_cov(rng, 10), with_gaps(rng, rng.normal(size=(1500, 10)))
    mask = ~np.isnan(x)

    def ours(mean, cov):
        return (
            jax.vmap(lambda x, m: jc.log_density(jc.Gaussian(mean, cov), x, m))(x, mask) @ weights
        )

    def padded(mean, cov):
        covs = jnp.where(mask[:, :, None] & mask[:, None, :], cov, jnp.eye(10))
        return log_normal(0, covs, jnp.where(mask, np.nan_to_num(x) - mean, 0), jnp) @ weights

    weights = rng.normal(size=len(x))
    assert_close(*(jax.jit(jax.grad(f, (0, 1)))(np.ones(10), cov) for f in (ours, padded)))


@pytest.mark.costly
def test_a_nearly_singular_covariance_keeps_its_accuracy(rng):
    """Rows that miss one of two near copies are well conditioned, though the whole is not."""
    factor = rng.normal(size=(12, 24))
    factor[1] = factor[0] + 1e-6 * rng.normal(size=24)
    cov, x = factor @ factor.T, with_gaps(rng, rng.normal(size=(1031, 12)))
    x[:, 1] = NAN
    expected = np.stack([imputed(np.zeros(12), cov, row)[0] for row in x])
    assert_close(jc.impute(jc.Gaussian(np.zeros(12), cov), x).mean, expected, tolerance=1e-12)


def test_multiple_imputations(rng):
    cov, row = random_cov(rng, 4), np.array([1, NAN, -1, NAN])
    draws = jc.sample(jax.random.key(0), jc.impute(jc.Gaussian(0, cov), row), 40_000)
    filled, spread, _ = imputed(np.zeros(4), cov, row)
    np.testing.assert_array_equal(draws[:, ::2], np.tile([1, -1], (40_000, 1)))
    assert_close((draws.mean(0), np.cov(draws.T)), (filled, spread), tolerance=0.03)


@pytest.mark.costly
def test_moments_build_no_covariance_for_each_row(rng, on_cpu):
    g, rows = jc.Gaussian(0, random_cov(rng, 16)), jax.ShapeDtypeStruct((200_000, 16), float)
    compiled = jax.jit(lambda x: jc.impute(g, x).variance).lower(rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 8 * rows.size
    assert sum(x.size for x in jax.tree.leaves(jax.eval_shape(jc.impute, g, rows))) < 3 * rows.size
