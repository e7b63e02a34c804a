"""Block identities, batching and index handling."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

import jaxcond as jc
from tests.reference import assert_close, conditional, log_normal, random_cov, slow


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.integers(2, 9), st.sampled_from([np.float32, np.float64]), st.integers(0, 2**31))
@pytest.mark.costly
def test_the_three_identities(size, dtype, seed):
    rng = np.random.default_rng(seed)
    observed = rng.permutation(size)[: rng.integers(1, size)]
    rest = np.setdiff1d(np.arange(size), observed)
    cov, (mean, x) = random_cov(rng, size, dtype=dtype), rng.normal(size=(2, size)).astype(dtype)
    g, precision = jc.Gaussian(mean, cov), np.linalg.inv(cov)

    by_covariance = jc.condition(g, observed, x[observed])
    by_precision = jc.condition(jc.Gaussian(mean, jc.Precision(precision)), observed, x[observed])
    for result in by_covariance, by_precision:
        assert_close(
            (result.mean, result.cov), conditional(mean, cov, observed, x[observed]), dtype
        )

    blocks = jc.partition(cov, observed)
    inverse, schur = jc.block_inverse(blocks), jc.schur_complement(cov, observed)
    assert_close(inverse.uu, np.linalg.inv(schur), dtype)
    assert_close(inverse.uo, -np.linalg.solve(schur, blocks.uo) @ np.linalg.inv(blocks.oo), dtype)
    assert_close(inverse.oo, precision[np.ix_(observed, observed)], dtype)

    product = jc.log_density(jc.marginal(g, observed), x[observed])
    product += jc.log_density(by_covariance, x[rest])
    assert_close(product, scipy.stats.multivariate_normal(mean, cov).logpdf(x), dtype)


@pytest.mark.parametrize(
    ("rows", "size"), [(1, 3), (63, 8), (16_385, 4), (20_000, 3), (70, 40), slow(300, 24)]
)
def test_every_row_of_an_awkward_batch(rows, size, rng):
    cov, (mean, x) = random_cov(rng, size, (rows,)), rng.normal(size=(2, rows, size))
    observed = rng.permutation(size)[: size // 2]
    g = jc.Gaussian(mean, cov)
    result = jax.vmap(lambda g, x: jc.condition(g, observed, x))(g, x[:, observed])
    assert_close((result.mean, result.cov), conditional(mean, cov, observed, x[:, observed]))
    assert_close(jc.log_density(g, x), log_normal(mean, cov, x))


def test_batched_gradient_is_the_symmetric_closed_form(rng, dtype):
    cov, x = random_cov(rng, 4, (300,), dtype), rng.normal(size=(300, 4)).astype(dtype)
    density = jax.vmap(lambda cov, x: jc.log_density(jc.Gaussian(0, cov), x))
    gradient = jax.jit(jax.grad(lambda cov: density(cov, x).sum()))(cov)
    inverse = np.linalg.inv(cov.astype(float))
    weights = inverse @ x[..., None]
    assert_close(gradient, (weights @ weights.mT - inverse) / 2, dtype)
    assert_close(gradient, gradient.mT, tolerance=4 * np.finfo(dtype).eps)


@pytest.mark.costly
def test_finite_differences_agree_to_second_order(rng):
    @jax.jit
    def function(mean, cov, values):
        result = jc.condition(jc.Gaussian(mean, cov), [2], values)
        return jc.log_density(result, jnp.ones(2))

    check_grads(function, (rng.normal(size=3), random_cov(rng, 3), np.ones(1)), order=2)


def test_second_derivatives_survive_a_scan():
    """Exact observations have each covariance repaired, which must keep its derivatives."""

    def last_variance(correlation):
        def step(cov, _):
            g = jc.observe(jc.Gaussian(0, cov), [1, 0], [0])
            return g.cov + jnp.array([[1, correlation], [correlation, 1]]), g.variance[1]

        return jax.lax.scan(step, jnp.eye(2), length=3)[1][-1]

    assert_close(jax.jit(jax.hessian(last_variance))(0.5), -4.0)  # of 1 + 2 (1 − correlation²)


def test_a_shared_covariance_is_factored_once_and_stays_shared(rng):
    g, values = jc.Gaussian(0, random_cov(rng, 5)), rng.normal(size=(1000, 2))
    result = jc.condition(g, [4, 1], values)
    assert result.cov.shape == (3, 3)
    assert result.variance.shape == (1000, 3)
    mapped = jax.jit(jax.vmap(lambda values: jc.condition(g, [4, 1], values).mean))
    assert "1000x2x2" not in mapped.lower(values).as_text()
    assert_close(mapped(values), conditional(g.mean, g.cov, [4, 1], values)[0])


def test_traced_indices_compile_once_and_may_differ_between_rows(rng):
    g = jc.Gaussian(rng.normal(size=4), random_cov(rng, 4))
    indices = np.array([[3, 0], [1, -2]])

    @jax.jit
    @chex.assert_max_traces(1)
    def means(indices):
        return jax.vmap(lambda observed: jc.condition(g, observed, [1, 2]).mean)(indices)

    for rows in indices, indices[::-1]:
        expected = [conditional(g.mean, g.cov, row % 4, np.array([1, 2]))[0] for row in rows]
        assert_close(means(rows), np.stack(expected))


def test_a_mask_selects_ascending_coordinates(rng):
    cov = random_cov(rng, 3)
    assert_close(jc.partition(cov, [True, False, True]).ou, cov[[0, 2]][:, [1]])


@pytest.mark.parametrize("form", [np.asarray, lambda cov: jc.Cholesky(np.linalg.cholesky(cov))])
def test_kalman_filter_on_the_nile(form):
    flow = sm.datasets.nile.load_pandas().data["volume"].to_numpy()

    def step(level, y):
        score = jc.log_density(jc.affine(level, [[1]], noise=15099), y)
        return jc.affine(jc.observe(level, [[1]], y, 15099), [[1]], noise=1469.1), score

    _, scores = jax.lax.scan(step, jc.Gaussian([0], form([[1e7]])), flow[:, None])
    assert scores.sum() == pytest.approx(-641.585578, abs=1e-6)


@pytest.mark.costly
def test_low_rank_never_forms_the_matrix(rng):
    size = 100_000
    factor, x = rng.normal(size=(size, 20)), rng.normal(size=size)

    def everything(factor, x):
        g = jc.Gaussian(0, jc.LowRank(factor, 0.5))
        rest = jc.condition(g, np.arange(0, size, 2), x[::2])
        filled = jc.impute(g, x.at[::3].set(jnp.nan))
        draws = jc.sample(jax.random.key(0), rest)
        parts = (
            jc.log_density(jc.marginal(g, np.arange(0, size, 2)), x[::2]),
            jc.log_density(rest, x[1::2]),
        )
        return jc.log_density(g, x), sum(parts), filled.variance, draws

    compiled = jax.jit(everything).lower(factor, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * factor.nbytes
    whole, product, *_ = compiled(factor, x)
    capacitance, projected = np.eye(20) + 2 * factor.T @ factor, 2 * factor.T @ x
    quadratic = 2 * x @ x - projected @ np.linalg.solve(capacitance, projected)
    expected = -(quadratic + np.linalg.slogdet(capacitance)[1] + size * np.log(np.pi)) / 2
    assert_close((whole, product), (expected, expected))


def test_constants_inside_a_compiled_function(rng):
    """XLA folds closed-over data and indices into the loop over a batch."""
    cov, x = random_cov(rng, 3, (300,)), rng.normal(size=(300, 3))

    def ours(cov, x):
        return jc.condition(jc.Gaussian(0, cov), jnp.array([1]), x[:1]).mean

    expected, _ = conditional(np.zeros(3), cov, [1], x[:, :1])
    both = jax.jit(lambda c, v: (jax.vmap(ours)(cov, v), jax.vmap(ours)(c, x)))(cov, x)
    assert_close(both, (expected, expected))
