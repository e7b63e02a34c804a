"""No digit is lost that the caller's numbers hold, under JAX's default settings."""

import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern

import jaxcond as jc
from jaxcond import kernels, solvers
from jaxcond.sklearn import GaussianImputer, GPRegressor
from tests.reference import assert_close, conditional, imputed, log_normal, slow

pytestmark = pytest.mark.usefixtures("x64_off")

KEY = jax.random.key(0)
UNIX_TIME, NORTHING = 1.7e9, 5.4e6
COV = np.array([[2, 1, 0.5], [1, 2, 1], [0.5, 1, 2]])
FORMS = {
    "dense": lambda cov: cov,
    "cholesky": lambda cov: jc.Cholesky(np.linalg.cholesky(cov)),
    "precision": lambda cov: jc.Precision(np.linalg.inv(cov)),
    "low_rank": lambda cov: jc.LowRank(
        np.linalg.cholesky(cov - np.diag(np.diag(cov)) / 8), np.diag(cov) / 8
    ),
}


def on_host(*results):
    for result in results:
        assert isinstance(result, np.ndarray | np.generic)
        assert result.dtype == np.float64
    return results if len(results) > 1 else results[0]


def moments(g):
    return g.mean, g.variance


def precise(array):
    return mpmath.matrix(np.asarray(array, float).tolist())


def precise_update(mean, cov, matrix, values, noise):
    gain = cov * matrix.T * (matrix * cov * matrix.T + noise * mpmath.eye(matrix.rows)) ** -1
    return mean + gain * (values - matrix * mean), cov - gain * matrix * cov


def as_float(matrix):
    return np.array(matrix.tolist(), float).squeeze()


# Tables and densities far from the origin


CENTRE = np.array([UNIX_TIME, NORTHING, 0.2])


@pytest.fixture
def table(rng):
    table = CENTRE + rng.multivariate_normal(np.zeros(3), COV, 30)
    table[np.arange(12), np.arange(12) % 3] = np.nan
    return table


@pytest.mark.parametrize("form", ["dense", "low_rank", slow("cholesky"), slow("precision")])
def test_imputation_keeps_observed_values_bit_for_bit(form, table):
    seen, filled = ~np.isnan(table), jc.impute(jc.Gaussian(CENTRE, FORMS[form](COV)), table)
    mean, variance, draw = on_host(*moments(filled), jc.sample(KEY, filled))
    np.testing.assert_array_equal(mean[seen], table[seen])
    np.testing.assert_array_equal(draw[seen], table[seen])
    np.testing.assert_array_equal(variance[seen], 0)
    expected = [imputed(np.zeros(3), COV, row - CENTRE)[0] for row in table]
    np.testing.assert_allclose(mean - CENTRE, expected, rtol=0, atol=1e-6)


def test_a_fitted_table_keeps_its_digits(table):
    seen, fit = ~np.isnan(table), jc.fit_gaussian(pd.DataFrame(table))
    centred = jc.fit_gaussian(table - CENTRE)
    mean, cov, _ = on_host(fit.model.mean, fit.model.cov, fit.log_likelihood)
    assert_close((mean - CENTRE, cov), (centred.model.mean, centred.model.cov), tolerance=1e-4)
    for filled in jc.impute(fit.model, table).mean, GaussianImputer().fit_transform(table):
        np.testing.assert_array_equal(filled[seen], table[seen])


@pytest.mark.parametrize("form", FORMS)
def test_a_marginal_far_from_the_origin_has_the_masked_density(form):
    mean, cov = np.full(3, 5e6 + 0.2), COV / 200
    g, x = jc.Gaussian(mean, FORMS[form](cov)), mean + np.array([0.05, np.nan, -0.12])
    expected = log_normal(mean[::2], cov[::2, ::2], x[::2])
    actual = jc.log_density(jc.marginal(g, [0, 2]), x[::2]), jc.log_density(g, x, ~np.isnan(x))
    assert_close(on_host(*actual), (expected, expected))


@pytest.mark.parametrize("form", ["dense", "cholesky"])
def test_a_marginal_keeps_a_correlation_next_to_one(form):
    rho = 1 - 1e-8
    g = jc.Gaussian(0, FORMS[form](np.array([[1, 0, rho], [0, 1, 0], [rho, 0, 1]])))
    spread, x = (1 - rho) * (1 + rho), np.array([0.5, 0.5001])
    squares = x[0] ** 2 + (x[1] - rho * x[0]) ** 2 / spread
    expected = -(squares + np.log(spread)) / 2 - np.log(2 * np.pi)
    assert jc.log_density(jc.marginal(g, [0, 2]), x) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("variance", [6.4e-53, 1e40])
@pytest.mark.parametrize("form", ["dense", "cholesky", slow("precision"), slow("low_rank")])
def test_variances_beyond_the_range_of_float32_are_returned(form, variance):
    g = jc.Gaussian(0, FORMS[form](variance * COV))
    expected = variance * conditional(np.zeros(3), COV, [0, 1], np.zeros(2))[1][0, 0]
    actual = on_host(
        jc.condition(g, [0, 1], [0, 0]).variance[0],
        jc.impute(g, [0, 0, np.nan]).variance[2],
        jc.observe(g, np.eye(3)[:2], [0, 0]).variance[2],
        jc.leave_one_out(g, [0, 0, 0]).variance[2],
        jc.schur_complement(g.cov, [0, 1])[0, 0],
        1 / g.precision[2, 2],
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "host", [np.ndarray.tolist, np.asarray, pd.DataFrame], ids=["list", "integers", "frame"]
)
def test_any_host_data_give_numpy_float64(host):
    g = jc.Gaussian(0, host(np.array([[2, 1], [1, 2]])))
    rest = jc.condition(g, [0], [2**40 + 1])
    on_host(*moments(rest), rest.cov, jc.entropy(rest), jc.sample(KEY, rest))
    assert rest.mean[0] == pytest.approx(2**39 + 0.5, abs=1e-3)


def test_the_helpers_of_a_model_keep_float64():
    gp = jc.GP(kernels.RBF(1 + 1e-12), 1e-60)
    again = jc.constrain(jc.unconstrain(gp))
    assert_close(
        on_host(again.kernel.lengthscale, again.noise), (1 + 1e-12, 1e-60), tolerance=1e-13
    )
    outputs = on_host(kernels.Coregional(2, [4, 1e100], [[1], [-1]]).covariance)
    np.testing.assert_allclose(outputs, [[4, -1e50], [-1e50, 1e100]])


def test_float32_arrays_give_float32_arrays():
    rest = jc.condition(jc.Gaussian(0, jnp.asarray(COV, jnp.float32)), [0], [1])
    t = jnp.arange(4, dtype=jnp.float32)
    forecast = jc.predict(jc.posterior(jc.GP(kernels.RBF()), t, t), t)
    for result in *moments(rest), rest.cov, jc.entropy(rest), *moments(forecast), forecast.cov:
        assert isinstance(result, jax.Array)
        assert result.dtype == np.float32


def test_a_key_draws_the_same_numbers_eagerly_and_under_jit():
    g = jc.Gaussian(0, COV)
    assert_close(jax.jit(jc.sample)(KEY, g), on_host(jc.sample(KEY, g)), tolerance=1e-5)


# Filters


TRANSITION, LEVEL = np.array([[1.0, 1], [0, 1]]), np.array([[1.0, 0]])
DRIFT, NOISE = np.array([1e-3, 1e-5]), 3e-3


def joseph_filter(mean, cov, ys):
    """Filter a local linear trend in the dtype of `cov`."""
    transition, drift, noise = (np.asarray(x, cov.dtype) for x in (TRANSITION, DRIFT, NOISE))
    for step, y in enumerate(ys):
        if step:
            mean, cov = transition @ mean, transition @ cov @ transition.T + np.diag(drift)
        gain = cov[:, 0] / (cov[0, 0] + noise)
        keep = np.eye(2, dtype=cov.dtype) - np.outer(gain, LEVEL.astype(cov.dtype))
        mean, cov = mean + gain * (y - mean[0]), keep @ cov @ keep.T + noise * np.outer(gain, gain)
    return mean, cov


def our_filter(state, ys):
    for step, y in enumerate(ys):
        if step:
            state = jc.affine(state, TRANSITION, noise=DRIFT)
        state = jc.observe(state, LEVEL, [y], NOISE)
    return state


def slope_variance(prior):
    """After two observations. It tends to 0.00701 as the prior widens."""
    with mpmath.workdps(60):
        zero, level, transition = mpmath.zeros(2, 1), precise(LEVEL), precise(TRANSITION)
        _, cov = precise_update(zero, float(prior) * mpmath.eye(2), level, 0, NOISE)
        cov = transition * cov * transition.T + precise(np.diag(DRIFT))
        return float(precise_update(zero, cov, level, 0, NOISE)[1][1, 1])


@pytest.mark.parametrize("form", ["dense", "cholesky"])
def test_an_eager_filter_tracks_a_position_far_from_the_origin(form, rng):
    ys = NORTHING + 1.1 * np.arange(20) + 0.05 * rng.normal(size=20)
    start = np.array([NORTHING, 0])
    state = our_filter(jc.Gaussian(start, FORMS[form](np.eye(2))), ys)
    mean, cov = joseph_filter(start, np.eye(2), ys)
    np.testing.assert_allclose(on_host(state.mean), mean, rtol=0, atol=1e-7)
    assert_close(on_host(state.cov), cov)


@pytest.mark.parametrize("prior", [1e4, 1e6])
@pytest.mark.parametrize(("form", "tolerance"), [("dense", 1e-6), ("cholesky", 1e-10)])
def test_a_wide_prior_leaves_the_right_slope_variance(form, tolerance, prior):
    state = our_filter(jc.Gaussian(0, FORMS[form](prior * np.eye(2))), [0.0, 1.0])
    assert state.variance[1] == pytest.approx(slope_variance(prior), rel=tolerance)
    assert state.variance[1] == pytest.approx(0.00701, rel=1e-4)


def test_a_float32_filter_is_as_accurate_as_josephs_form(rng):
    priors = np.float32(np.array([[1e2], [1e3], [1e4], [1e6]]) * rng.uniform(1, 2, (4, 40)))

    def ours(prior):
        return our_filter(jc.Gaussian(0, prior * jnp.eye(2)), [0.0, 1.0]).variance[1]

    def josephs(prior):
        return joseph_filter(np.zeros(2), np.diag(np.float32([prior, prior])), [0, 1])[1][1, 1]

    expected = np.vectorize(slope_variance)(priors)
    our_error, josephs_error = (
        np.sqrt(np.mean((np.asarray(actual, float) - expected) ** 2, 1))
        for actual in (jax.jit(jnp.vectorize(ours))(priors), np.vectorize(josephs)(priors))
    )
    np.testing.assert_array_less(our_error, 1.5 * josephs_error)  # two roundings differ by luck


@pytest.mark.parametrize("prior", [1e4, 1e6])
def test_a_float32_square_root_filter_survives_a_wide_prior(prior):
    start = jc.Gaussian(0, jc.Cholesky(prior**0.5 * jnp.eye(2, dtype=jnp.float32)))
    state = jax.jit(lambda start: our_filter(start, [0.0, 1.0]))(start)
    assert isinstance(state.structure, jc.Cholesky)
    assert state.variance.dtype == np.float32
    assert state.variance[1] == pytest.approx(slope_variance(prior), rel=1e-2)


def nearly_parallel(dtype):
    """Return two measurements that differ by d, and their noise d², which 1 + d² loses.

    This is the example of Dyer and McReynolds (1969). A square-root update is good to about ε/d.
    """
    d = 2.0**-30 if dtype == np.float64 else 2.0**-13
    matrix = np.array([[1, 1, 1], [1, 1, 1 + d]], dtype)
    return matrix, matrix @ np.array([1, 2, 4], dtype), d**2, 50 * np.finfo(dtype).eps / d


def square_root_update(scale, matrix, values, noise):
    prior = jc.Gaussian(0, jc.Cholesky(scale * jnp.eye(3, dtype=matrix.dtype)))
    result = jc.observe(prior, matrix, values, noise)
    return result.mean, result.cov


def precise_square_root_update(scale, matrix, values, noise):
    prior = mpmath.zeros(3, 1), scale**2 * mpmath.eye(3)
    return precise_update(*prior, precise(matrix), precise(values), noise)


def test_a_cholesky_form_resolves_nearly_parallel_measurements(dtype):
    with jax.enable_x64(dtype == np.float64), mpmath.workdps(80):
        *problem, tolerance = nearly_parallel(dtype)
        expected = [as_float(x) for x in precise_square_root_update(1, *problem)]
        assert_close(square_root_update(1.0, *problem), expected, tolerance=tolerance)


@pytest.mark.parametrize("derivative", [jax.jacrev, slow(jax.jacfwd)])
def test_the_square_root_update_has_its_gradient(derivative, dtype):
    with jax.enable_x64(dtype == np.float64), mpmath.workdps(80):
        *problem, tolerance = nearly_parallel(dtype)
        step = mpmath.mpf(10) ** -20
        above, below = (precise_square_root_update(1 + h, *problem) for h in (step, -step))
        expected = [as_float((a - b) / (2 * step)) for a, b in zip(above, below, strict=True)]
        actual = jax.jit(derivative(lambda scale: square_root_update(scale, *problem)))(dtype(1))
        assert_close(actual, expected, tolerance=4 * tolerance)


def given_their_sum(value, cov=COV):
    gain = cov.sum(1) / cov.sum()
    return gain * value, cov - gain[:, None] * cov.sum(1)


@pytest.mark.parametrize("repeat", ["once", "in_one_call", "in_two_calls"])
def test_a_cholesky_form_takes_an_exact_constraint_any_number_of_times(repeat, dtype):
    g = jc.Gaussian(0, jc.Cholesky(np.linalg.cholesky(COV).astype(dtype)))
    matrix = np.array([[1, 1, 1], [2, 2, 2]] if repeat == "in_one_call" else [[1, 1, 1]], dtype)
    for _ in range(2 if repeat == "in_two_calls" else 1):
        g = jc.observe(g, matrix, 3 * matrix[:, 0])
    assert isinstance(g.structure, jc.Cholesky)
    assert_close((g.mean, g.cov), given_their_sum(3), dtype)
    assert_close(jc.sample(KEY, g, (5,)).sum(1), np.full(5, 3), dtype)
    with pytest.raises(ValueError, match="contradict"):
        jc.observe(g, matrix, 4 * matrix[:, 0])


def test_a_repeated_constraint_on_a_cholesky_form_has_its_gradient():
    def summary(mean, cov):
        return mean[0] + cov[0, 1] + cov[2, 2]

    def ours(lower, value):
        g = jc.Gaussian(0, jc.Cholesky(jnp.tril(lower)))
        g = jc.observe(g, np.ones((2, 3)), jnp.full(2, value))
        return summary(g.mean, g.cov)

    def textbook(lower, value):
        return summary(*given_their_sum(value, jnp.tril(lower) @ jnp.tril(lower).T))

    lower = np.linalg.cholesky(COV)
    slopes = (jax.jit(jax.grad(f, (0, 1)))(lower, 3.0) for f in (ours, textbook))
    assert_close(*slopes, np.float32)


# Gaussian processes


T, NEW = np.linspace(0, 10, 16)[:, None], np.array([[0.3], [4.4], [9.1]])
WAVE = 0.02 * np.sin(T[:, 0])
SIGNAL, SCATTER = 4e-4, 4e-6
SOLVERS = {
    "exact": solvers.Exact(),
    "state_space": solvers.StateSpace(),
    "vecchia": solvers.Vecchia(16),
    "inducing": solvers.Inducing(T),
}


def survey(mean=NORTHING, solver=None, unit=1):
    return jc.GP(kernels.Matern32(2.0 * unit, SIGNAL), SCATTER, mean, solver)


def by_scikit_learn(X=T, y=WAVE, new=NEW):
    """Return the likelihood of the centred survey, and the mean and the variance at `new`."""
    kernel = SIGNAL * Matern(2.0, nu=1.5)
    model = GaussianProcessRegressor(kernel, alpha=SCATTER, optimizer=None).fit(X, y)
    mean, sd = model.predict(new, return_std=True)
    return model.log_marginal_likelihood_value_, mean, sd**2


@pytest.mark.parametrize("solver", ["exact", *map(slow, list(SOLVERS)[1:])])
def test_predictions_resolve_centimetres_in_a_northing(solver):
    gp = survey(solver=SOLVERS[solver])
    forecast = jc.predict(jc.posterior(gp, T, NORTHING + WAVE), NEW)
    score = jc.log_marginal_likelihood(gp, T, NORTHING + WAVE)
    on_host(score, *moments(forecast), forecast.cov, jc.sample(KEY, forecast))
    actual = score, forecast.mean - NORTHING, forecast.variance
    assert_close(actual, by_scikit_learn(), tolerance=1e-5)


def test_updates_and_cross_validation_resolve_centimetres_in_a_northing():
    y = NORTHING + WAVE
    post = jc.update(jc.posterior(survey(), T[:12], y[:12]), T[12:], y[12:])
    mean, variance = on_host(*jc.cross_validate(post))
    others = ~np.eye(len(T), dtype=bool)
    expected = np.hstack([by_scikit_learn(T[rows], WAVE[rows], T[~rows])[1:] for rows in others])
    assert_close((mean - NORTHING, variance - SCATTER), tuple(expected), tolerance=1e-5)


@pytest.mark.parametrize("trend", [False, slow(True)])
def test_sample_paths_resolve_centimetres_in_a_northing(trend):
    def draw(offset):
        post = jc.posterior(survey(jc.Trend(0) if trend else offset), T, offset + WAVE)
        return on_host(jc.sample_paths(KEY, post, 3, features=32)(NEW)) - offset

    assert_close(draw(NORTHING), draw(0.0), tolerance=1e-5)


def test_a_fit_resolves_centimetres_in_a_northing(rng):
    y = NORTHING + WAVE + 0.002 * rng.normal(size=len(T))
    model = GPRegressor(kernels.RBF(1.0, SIGNAL), SCATTER, NORTHING, starts=1).fit(T, y)
    on_host(model.fit_.log_likelihood, model.model_.mean, model.model_.kernel.lengthscale)
    assert model.model_.mean == pytest.approx(NORTHING, abs=0.05)
    assert_close(model.predict(T) - NORTHING, WAVE, tolerance=0.3)


def dense_data():
    """Return data that leave a posterior deviation of about 0.004 under a prior one of 1."""
    x, new = np.linspace(0, 1, 40, dtype=np.float32), np.linspace(0, 1, 300, dtype=np.float32)
    model = GaussianProcessRegressor(RBF(0.3), alpha=1e-4, optimizer=None)
    model.fit(np.float64(x)[:, None], np.sin(x))
    cov = model.predict(np.float64(new)[:, None], return_cov=True)[1]
    post = jc.posterior(jc.GP(kernels.RBF(0.3), 1e-4), jnp.asarray(x), jnp.sin(x))
    return post, jnp.asarray(new), cov


@pytest.mark.parametrize("transform", [lambda f: f, slow(jax.jit)], ids=["eager", "jit"])
def test_a_float32_prediction_keeps_a_small_covariance(transform):
    def read(post, new):
        forecast = jc.predict(post, new)
        return forecast.variance, forecast.cov, jc.sample(KEY, forecast, (2000,)).std(0)

    post, new, expected = dense_data()
    variance, cov, spread = transform(read)(post, new)
    assert_close((variance, cov), (np.diag(expected), expected), tolerance=1e-4)
    np.testing.assert_allclose(spread, np.sqrt(np.diag(expected)), rtol=0.1)


# Opting out of float64


def stored_dtype(post):
    """Return the dtype of the factor, which is the largest thing that a posterior holds."""
    return max(filter(eqx.is_inexact_array, jax.tree.leaves(post)), key=np.size).dtype


def test_a_posterior_keeps_the_working_dtype_that_it_was_built_in():
    with jc.working_dtype("float32"):
        post = jc.posterior(survey(0.0), T[:12], WAVE[:12])
    grown = jc.update(post, T[12:], WAVE[12:])
    for each in post, grown, pickle.loads(pickle.dumps(post)), jax.jit(lambda post: post)(post):
        assert stored_dtype(each) == np.float32
    assert_close(moments(jc.predict(grown, NEW)), by_scikit_learn()[1:], tolerance=1e-3)
    assert stored_dtype(jc.posterior(survey(0.0), T, WAVE)) == np.float64


@pytest.mark.parametrize("solver", ["exact", slow("state_space"), slow("vecchia")])
def test_host_data_are_centred_before_they_are_rounded(solver):
    gp, times, y = survey(solver=SOLVERS[solver], unit=60), UNIX_TIME + 60 * T, NORTHING + WAVE
    with jc.working_dtype("float32"):
        score = jc.log_marginal_likelihood(gp, times, y)
        mean, variance = moments(jc.predict(jc.posterior(gp, times, y), UNIX_TIME + 60 * NEW))
    actual = score, np.asarray(mean, float) - NORTHING, variance
    assert_close(actual, by_scikit_learn(), tolerance=1e-3)


def test_a_traced_float32_posterior_keeps_the_digits_of_points_that_are_closed_over():
    with jc.working_dtype("float32"):
        post = jc.posterior(survey(0.0, unit=60), UNIX_TIME + 60 * T[:12], WAVE[:12])

    def forecast(post):
        post = jc.update(post, UNIX_TIME + 60 * T[12:], WAVE[12:])
        return moments(jc.predict(post, UNIX_TIME + 60 * NEW))

    assert_close(jax.jit(forecast)(post), by_scikit_learn()[1:], tolerance=1e-3)


@pytest.mark.filterwarnings("error")
def test_a_float32_fit_centres_each_output(rng):
    X = np.column_stack([UNIX_TIME + 60 * np.tile(T[:, 0], 2), np.repeat([0, 1], len(T))])
    level, wave = NORTHING * X[:, 1], np.tile(WAVE, 2)
    y = level + wave + 0.001 * rng.normal(size=len(X))
    gp = jc.GP(kernels.RBF(60.0, SIGNAL, dims=0) * kernels.Coregional(2), SCATTER)
    with jc.working_dtype("float32"):
        post = jc.posterior(jc.fit(gp, X, y, starts=3).model, X, y)
    assert_close(jc.predict(post, X).mean - level, wave, tolerance=0.15)


def test_the_working_dtype_nests_and_reaches_a_function_that_is_already_compiled():
    build = jax.jit(lambda y: jc.posterior(survey(0.0), T, y))
    assert stored_dtype(build(WAVE)) == np.float64
    with jc.working_dtype(np.float32):
        assert stored_dtype(build(WAVE)) == np.float32
        with jc.working_dtype("float64"):
            assert stored_dtype(build(WAVE)) == np.float64
            assert not jax.config.jax_enable_x64
        assert stored_dtype(build(WAVE)) == np.float32
    with pytest.raises(KeyError), jc.working_dtype("float32"):
        raise KeyError
    assert stored_dtype(build(WAVE)) == np.float64


def test_a_float32_working_dtype_leaves_no_float64_in_a_program():
    slope = jax.jit(jax.value_and_grad(jc.log_marginal_likelihood))
    args = jax.tree.map(jnp.asarray, (survey(0.0), T, WAVE))
    assert re.search(r"[x<]f64>", slope.lower(*args).as_text())
    with jc.working_dtype("float32"):
        assert not re.search(r"[x<]f64>", slope.lower(*args).as_text())


def test_a_float32_working_dtype_zeroes_no_variance_that_it_resolves():
    with jc.working_dtype("float32"):
        post, new, expected = dense_data()
        forecast = jc.predict(post, new)
        for variance in forecast.variance, np.diag(forecast.cov):
            np.testing.assert_allclose(variance, np.diag(expected), rtol=0.5)


@pytest.mark.parametrize("name", ["int32", "float16"])
def test_other_working_dtypes_are_refused(name):
    with pytest.raises(ValueError, match="float32"), jc.working_dtype(name):
        pass
