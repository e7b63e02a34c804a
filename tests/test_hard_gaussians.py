"""Hard but ordinary Gaussians: extreme units, singular matrices and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import jaxcond as jc
from tests.reference import assert_close, conditional, log_normal, random_cov, slow

KEY = jax.random.key(0)
# Two parts, their total, the first part again, and a quantity that they inform.
MIXING = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0], [0.5, -0.25, 1]])


def rounding(dtype):
    return 100 * np.finfo(dtype).eps


@pytest.mark.parametrize("rows", [1, slow(40)])
def test_mixed_units(rows, rng, dtype):
    cov, x = random_cov(rng, 4, (rows,)), rng.normal(size=(rows, 4))
    units = np.array([1e-4, 1e4, 1e4, 1e-4])
    g = jc.Gaussian(0, (cov * np.outer(units, units)).astype(dtype))
    result = jc.condition(g, [0, 1], (x * units)[:, :2].astype(dtype))
    actual = result.mean / units[2:], result.cov / np.outer(units[2:], units[2:])
    assert_close(actual, conditional(np.zeros(4), cov, [0, 1], x[:, :2]), dtype)
    assert_close(jc.log_density(g, (x * units).astype(dtype)), log_normal(0, cov, x), dtype)


@pytest.mark.parametrize("form", ["dense", "low_rank", slow("cholesky")])
@pytest.mark.costly
def test_singular_observed_block(form, dtype):
    mixing = MIXING.astype(dtype)
    g = jc.Gaussian(0, jc.LowRank(mixing, 0) if form == "low_rank" else mixing @ mixing.T)
    g = g.factored() if form == "cholesky" else g
    values = np.array([0.3, 0.4, 0.7, 0.3], dtype)
    result = jc.condition(g, range(4), values)
    assert_close((result.mean, result.cov), (np.array([0.05]), np.eye(1)), dtype)

    def predicted(mean, values):
        return jc.condition(jc.Gaussian(mean, g.structure), range(4), values).mean[0]

    by_mean, by_values = jax.jit(jax.grad(predicted, (0, 1)))(g.mean, values)
    assert np.isfinite(by_mean).all()
    assert_close(by_values @ mixing[:4, :2], mixing[4, :2], dtype)

    with pytest.raises(ValueError, match="contradict"):
        jc.condition(g, range(4), values + np.array([0, 0, 0.1, 0], dtype))
    assert jc.log_density(g, np.array([0.3, 0.4, 0.8, 0.3, 0], dtype)) == -np.inf
    x = MIXING @ [0.3, 0.4, -1]
    expected = scipy.stats.multivariate_normal(cov=MIXING @ MIXING.T, allow_singular=True).logpdf(x)
    assert_close(jc.log_density(g, x.astype(dtype)), expected, dtype)


def test_unequal_scales_are_not_singular(dtype):
    g = jc.Gaussian(0, np.diag([1e-8, 1e8]).astype(dtype))
    assert_close(jc.log_density(g, np.array([1e-4, 0], dtype)), -0.5 - np.log(2 * np.pi), dtype)


@pytest.mark.costly
def test_singular_and_bad_members_leave_the_others_alone(rng, dtype):
    cov, values = random_cov(rng, 5, (100,), dtype), np.tile([0.3, 0.4, 0.7, 0.3], (100, 1))
    expected = conditional(np.zeros(5), cov.astype(float), range(4), values)[0]
    cov[17], expected[17] = MIXING @ MIXING.T, 0.05
    cov[60, 4, 4] = -1

    def total(cov):
        means = jax.vmap(lambda c, v: jc.condition(jc.Gaussian(0, c), range(4), v).mean)(
            cov, values.astype(dtype)
        )
        return means.sum(), means

    gradient, means = jax.jit(jax.grad(total, has_aux=True))(cov)
    good = np.arange(100) != 60
    assert_close(means[good], expected[good], dtype)
    assert np.isfinite(gradient[good]).all()
    assert np.isnan(means[60]).all()
    assert np.isnan(gradient[60]).any()
    with pytest.raises(ValueError, match=r"not positive semidefinite.*member \[60\]"):
        jc.condition(jc.Gaussian(0, cov), range(4), values.astype(dtype))


@pytest.mark.costly
def test_an_exact_constraint_can_be_sampled_repeated_and_conditioned(rng, dtype):
    prior = jc.Gaussian(rng.normal(size=(200, 6)).astype(dtype), random_cov(rng, 6, (200,), dtype))
    ones = np.ones((1, 6), dtype)
    g = jc.observe(prior, ones, [1])
    again = jc.observe(g, ones, [1])
    assert_close((again.mean, again.cov), (g.mean, g.cov), dtype)
    draws = jc.sample(KEY, again)
    np.testing.assert_allclose(draws.sum(-1), 1, atol=rounding(dtype))
    last = jc.condition(again, range(5), draws[:, :5])
    assert_close(last.mean, draws[:, 5:], dtype)
    assert np.all((last.variance >= 0) & (last.variance < rounding(dtype)))
    assert np.isfinite(jc.log_density(again, draws)).all()
    with pytest.raises(ValueError, match="contradict"):
        jc.observe(g, ones, [2])


@pytest.mark.costly
def test_samples_from_a_noise_free_smooth_covariance(dtype):
    x = np.linspace(0, 1, 1000)
    cov = np.exp(-0.5 * ((x[:, None] - x) / 0.2) ** 2).astype(dtype)
    g = jc.Gaussian(0, cov)
    assert_close(np.cov(jc.sample(KEY, g, 4000).T), cov, tolerance=0.08)
    assert_close(g.factored().cov, cov, tolerance=2000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("factored", [False, slow(True)])
def test_a_vague_prior_meets_precise_observations(factored, dtype):
    identity = np.eye(3, dtype=dtype)
    prior = jc.Gaussian(0, jc.Cholesky(1e3 * identity) if factored else 1e6 * identity)
    values = jnp.ones((1000, 3), dtype)
    g, _ = jax.lax.scan(lambda g, y: (jc.observe(g, identity, y, 1e-6), None), prior, values)
    np.testing.assert_array_equal(g.cov, g.cov.T)
    assert_close((g.mean, g.cov), (np.ones(3), 1e-9 * np.eye(3)), tolerance=0.01)


def test_empty_sets_and_batches(rng, dtype):
    g = jc.Gaussian(np.ones(3, dtype), random_cov(rng, 3, dtype=dtype))
    nothing = jc.condition(g, [], [])
    assert_close((nothing.mean, nothing.cov), (g.mean, g.cov), dtype)
    everything = jc.condition(g, [0, 1, 2], [1, 2, 3])
    assert (everything.mean.shape, everything.cov.shape) == ((0,), (0, 0))
    assert jc.log_density(everything, []) == 0
    assert jc.condition(g, [1], np.zeros((0, 1))).mean.shape == (0, 2)
    assert jc.impute(g, np.zeros((0, 3))).variance.shape == (0, 3)
    assert jc.log_density(jc.Gaussian(0, np.zeros((0, 3, 3))), [1, 2, 3]).shape == (0,)


def test_slight_asymmetry_is_averaged(rng, dtype):
    cov = random_cov(rng, 3)
    skew = 0.003 * np.sqrt(np.outer(np.diag(cov), np.diag(cov))) * (np.tri(3) - np.tri(3).T)
    actual = jc.log_density(jc.Gaussian(0, (cov + skew).astype(dtype)), [1, 2, 3])
    assert_close(actual, log_normal(0, cov, np.array([1, 2, 3])), dtype)


GOOD = np.array([[1, 0.5, 0.2], [0.5, 1, 0.3], [0.2, 0.3, 1]])
PAIRWISE = np.array([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]])
BAD_VALUES = [
    ({"cov": np.linalg.cholesky(GOOD)}, "not symmetric.*Cholesky"),
    ({"cov": PAIRWISE}, "not positive semidefinite"),
    ({"cov": np.where(np.eye(3), GOOD, np.nan)}, "covariance holds NaN"),
    ({"cov": np.diag([1, 1, np.inf])}, "covariance holds NaN or infinity"),
    ({"mean": np.array([0, 0, np.nan])}, "mean holds NaN"),
    ({"values": np.array([np.inf, 0])}, "values hold NaN or infinity"),
    ({"observed": np.array([0, 3])}, "out of range"),
    ({"observed": np.array([2, -1])}, "repeated"),
]


def conditional_mean(mean, cov, observed, values):
    return jc.condition(jc.Gaussian(mean, cov), observed, values).mean


jitted_mean = jax.jit(conditional_mean)


@pytest.mark.parametrize(("change", "message"), BAD_VALUES)
def test_bad_values_raise_or_give_nan(change, message, dtype):
    good = {"mean": np.zeros(3), "cov": GOOD, "observed": np.array([1, 0]), "values": np.ones(2)}
    with pytest.raises(ValueError, match=message):
        conditional_mean(**good | change)
    assert np.isnan(jitted_mean(**good | change)).all()
    with pytest.raises(ValueError, match=message):
        jc.explain(jitted_mean)(**good | change)
    assert_close(jc.explain(jitted_mean)(**good), conditional_mean(**good), dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: jc.log_density(g, [0, np.nan, 0]), "observed="),
        (lambda g: jc.log_density(g, [0, 0, 0], [0, 1, 1]), "boolean mask"),
        (lambda g: jc.condition(g, [0, 1], np.ones((2, 1))), r"shape \(..., 2\)"),
        (lambda g: jc.condition(g, [0.5], [1]), "integers"),
        (lambda g: jc.observe(g, np.eye(3), [1, 2, 3], -1), "noise variance is negative"),
        (lambda g: jc.impute(g, [np.inf, 0, 0]), "infinity"),
        (lambda g: jc.Gaussian([0, 0], g.cov), r"shape \(..., 3\)"),
        (lambda g: jc.entropy(jc.Gaussian(0, jc.Cholesky(g.cov))), "not lower triangular"),
        (lambda g: jc.entropy(jc.Gaussian(0, jc.LowRank(g.cov, -1))), "negative diagonal"),
        (lambda g: jc.Gaussian(0, np.ones((2, 2))).precision, "singular"),
        (lambda g: jc.mutual_information(g, [0, 1], [1]), "repeated"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(jc.Gaussian(0, GOOD))


def test_data_as_users_hold_it(dtype):
    cov, rows = [[2, 1], [1, 2]], [[1, None], [None, 2]]
    tables = rows, pd.DataFrame(rows), pd.DataFrame(rows, dtype="Int64"), np.array(rows, float)
    for table in tables:
        filled = jc.impute(jc.Gaussian(pd.Series([0, 0]), pd.DataFrame(cov)), table)
        assert_close(filled.mean, np.array([[1, 0.5], [1, 2]]), dtype)
    assert_close(jc.condition(jc.Gaussian([0, 0], cov), [-1], [4]).mean, np.array([2]), dtype)


@pytest.mark.costly
def test_information_of_singular_gaussians():
    line, plane = jc.Gaussian(0, np.ones((2, 2))), jc.Gaussian(0, np.eye(2))
    assert jc.kl_divergence(plane, line) == np.inf
    assert jc.kl_divergence(line, line) == pytest.approx(0, abs=1e-12)
    assert jc.mutual_information(line, [0], [1]) == np.inf
    assert jc.entropy(line) == pytest.approx(np.log(4 * np.pi * np.e) / 2)
    assert_close(jc.leave_one_out(line, [3, 3]), (np.full(2, 3), np.zeros(2)))


def test_a_sample_from_a_bad_covariance_has_no_gradient():
    def draw(mean):
        return jc.sample(jax.random.key(0), jc.Gaussian(mean, [[1, 2], [2, 1]])).sum()

    assert np.isnan(jax.jit(jax.grad(draw))(np.zeros(2))).all()


@pytest.mark.parametrize(
    "step", [jc.affine, lambda g, *rest, **noise: jc.observe(g, *rest, np.zeros(3), **noise)]
)
@pytest.mark.costly
def test_a_negative_eigenvalue_that_no_entry_shows_is_an_error(step, dtype):
    bad, good = (1.9 * np.eye(3) - 0.9).astype(dtype), np.eye(3, dtype=dtype)
    with pytest.raises(ValueError, match="The covariance is not positive semidefinite"):
        step(jc.Gaussian(0, bad), good, noise=10.0)
    with pytest.raises(ValueError, match="noise covariance is not positive semidefinite"):
        step(jc.Gaussian(0, 10 * good), good, noise=bad)
    traced = jax.vmap(lambda cov: step(jc.Gaussian(0, cov), good, noise=10.0).variance)
    assert np.isnan(traced(np.stack([bad, good]))[:, 0]).tolist() == [True, False]


@pytest.mark.parametrize(("size", "batch"), [(10, ()), (3, (16,))])
def test_conditioning_finds_a_negative_eigenvalue_among_the_other_coordinates(size, batch):
    cov = np.eye(size) - 1.8 / (size - 1) * (1 - np.eye(size))
    with pytest.raises(ValueError, match="not positive semidefinite"):
        jc.condition(jc.Gaussian(0, np.broadcast_to(cov, (*batch, size, size))), [0], [1])
