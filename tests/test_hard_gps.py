"""Hard but ordinary inputs to Gaussian processes, and published answers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import jaxcond as jc
from jaxcond import kernels
from tests.reference import assert_close, compilations, mauna_loa, slow

X = np.linspace(0, 5, 20)
Y = np.sin(X)
NEW = np.array([0.1, 2.2, 6])


def results(gp, X, y, X_new):
    prediction = jc.predict(jc.posterior(gp, X, y), X_new)
    return jc.log_marginal_likelihood(gp, X, y), prediction.mean, prediction.variance


def scikit_learn(kernel, noise, X, y, X_new):
    model = GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(
        X.reshape(len(X), -1), y
    )
    mean, deviation = model.predict(X_new.reshape(len(X_new), -1), return_std=True)
    return model.log_marginal_likelihood_value_, mean, deviation**2


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_units_of_the_targets(unit, dtype):
    gp = jc.GP(kernels.RBF(1, unit**2), 0.1 * unit**2)
    score, mean, variance = results(
        gp, X.astype(dtype), (unit * Y).astype(dtype), NEW.astype(dtype)
    )
    actual = score + 20 * np.log(unit), mean / unit, variance / unit**2
    assert_close(actual, scikit_learn(sk.RBF(), 0.1, X, Y, NEW), dtype)


@pytest.mark.parametrize("kind", [float, int, "datetime64[s]"])
def test_timestamps_get_float64_with_x64_off(kind, x64_off):
    steps = np.arange(20)
    times, new = ((1_700_000_000 + 60 * x).astype(kind) for x in (steps, np.array([3, 21])))
    score, *moments = results(jc.GP(kernels.RBF(200), 0.01), times, Y, new)
    expected, *expected_moments = scikit_learn(
        sk.RBF(200), 0.01, 60.0 * steps, Y, np.array([180, 1260])
    )
    assert_close(score, expected)
    assert_close(moments, expected_moments)
    assert moments[0].dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("gp", "inputs", "working", "message"),
    [
        (jc.GP(kernels.RBF(200.0), 0.1), 1.7e9 + 60 * X, "float64", "inputs are rounded.*Centre"),
        (jc.GP(kernels.RBF(5.0), 1e-8), X, "float32", "too small for float32.*working_dtype"),
    ],
)
def test_float32_refuses_what_it_cannot_resolve(gp, inputs, working, message, x64_off):
    jitted, arguments = jax.jit(results), (gp, inputs, Y, inputs[:3])
    with jc.working_dtype(working):
        assert all(np.isnan(value).all() for value in jitted(*arguments))
        with pytest.raises(ValueError, match=message):
            jc.explain(jitted)(*arguments)


@pytest.mark.costly
def test_noise_free_data_are_interpolated(dtype):
    grid = np.concatenate([np.linspace(0, 5, 150), [0, 5]]).astype(dtype)
    post = jc.posterior(jc.GP(kernels.RBF(), 0), grid[:-1], np.sin(grid[:-1]))
    prediction = jc.predict(jc.update(post, grid[-1:], np.sin(grid[-1:])), grid)
    rounding = np.finfo(dtype).eps
    np.testing.assert_allclose(prediction.mean, np.sin(grid), atol=10 * rounding**0.5)
    assert np.all((prediction.variance >= 0) & (prediction.variance < 1000 * rounding))
    draws = jc.sample(jax.random.key(0), prediction)
    np.testing.assert_allclose(draws, np.sin(grid), atol=100 * rounding**0.5)
    with pytest.raises(ValueError, match="different targets"):
        jc.update(post, grid[-1:], grid[-1:])


def test_targets_as_a_column_and_with_gaps(dtype):
    gp = jc.GP(kernels.RBF(), 0.1)
    assert jc.log_marginal_likelihood(gp, [0, 1, 2], [[1], [2], [3]]) == pytest.approx(
        -6.78, abs=0.005
    )
    kept = np.arange(20) % 3 > 0
    gaps = results(gp, X.astype(dtype), np.where(kept, Y, np.nan).astype(dtype), NEW)
    assert_close(gaps, scikit_learn(sk.RBF(), 0.1, X[kept], Y[kept], NEW), dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda gp: jc.posterior(gp, np.where(X > 4, np.nan, X), Y), "inputs hold NaN"),
        (lambda gp: jc.posterior(gp, X, Y[:5]), r"shape \(n,\)"),
        (lambda gp: jc.posterior(jc.GP(gp.kernel, -1), X, Y), "`noise` must be"),
        (lambda gp: jc.predict(jc.posterior(gp, X, Y), np.ones((3, 2))), r"shape \(n, 1\)"),
        (lambda gp: jc.predict(jc.posterior(jc.GP(gp.kernel, X), X, Y), NEW, noisy=True), "noise="),
        (lambda gp: jc.log_marginal_likelihood(jc.GP(gp.kernel, 0), 0 * X, Y), "singular"),
        (
            lambda gp: jc.predict(jc.posterior(jc.GP(gp.kernel, mean=jc.Trend(1)), [0], [1]), NEW),
            "trend",
        ),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(jc.GP(kernels.RBF(), 0.1))


def test_data_frames_are_matched_by_name_and_posteriors_pickle(rng, x64_off):
    table = pd.DataFrame({"a": X, "b": rng.normal(size=20)})
    post = jc.posterior(jc.GP(kernels.Matern32([1, 3]), 0.1, lambda x: 2 * x[0]), table, Y + 2 * X)
    _, mean, _ = scikit_learn(sk.Matern([1, 3]), 0.1, table.to_numpy(), Y, table.to_numpy())
    assert_close(jc.predict(post, table[["b", "a"]]).mean, mean + 2 * X, np.float32)
    row = table[["b", "a"]].iloc[3]
    assert_close(jc.predict(post, row).mean, (mean + 2 * X)[3:4], np.float32)
    post = pickle.loads(pickle.dumps(jc.posterior(jc.GP(kernels.Matern32([1, 3]), 0.1), table, Y)))
    assert_close(jc.predict(post, table).mean, mean, np.float32)


def test_dates_and_jax_arrays_join_host_data(x64_off):
    days = pd.date_range("2020-01-01", periods=20, tz="Europe/Paris")
    post = jc.posterior(jc.GP(kernels.RBF(1e5), 0), days, Y)
    assert_close(jc.predict(post, [days[3], days[5].tz_convert("UTC")]).mean, Y[[3, 5]], np.float32)
    post = jc.update(jc.posterior(jc.GP(kernels.RBF(0.2), 0), X, Y), jnp.array([7]), jnp.ones(1))
    assert_close(jc.predict(post, [7]).mean, np.ones(1), np.float32)


def test_many_predictions_take_bounded_memory(on_cpu):
    post = jc.posterior(jc.GP(kernels.RBF(), 0.1), np.linspace(0, 5, 500), np.zeros(500))
    variance = jax.jit(lambda post, x: jc.predict(post, x).variance)
    memory = variance.lower(post, jnp.zeros(100_000)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.1 * 8 * 500 * 100_000


@pytest.mark.costly
def test_a_loop_of_updates_compiles_a_few_times(rng):
    x, gp = rng.uniform(0, 20, 200), jc.GP(kernels.Matern52(1.1), 0.01)
    post = jc.posterior(gp, x[:10], np.sin(x[:10]))
    with compilations() as counts:
        for point in x[10:]:
            post = jc.update(post, point, np.sin(point))
            prediction = jc.predict(post, point + 0.1)
            assert prediction.variance > 0
    assert max(counts.values()) <= 10
    expected = scikit_learn(sk.Matern(1.1, nu=2.5), 0.01, x, np.sin(x), x[-1:] + 0.1)
    assert_close((prediction.mean, prediction.variance), expected[1:])


@pytest.mark.parametrize("size", [1, 97, 599, 600, slow(1500)])
def test_sizes_around_the_switches_of_algorithm(size, rng):
    x, y = rng.uniform(0, 30, (size, 1)), rng.normal(size=size)
    theirs = GaussianProcessRegressor(
        2 * sk.Matern(0.7) + sk.WhiteKernel(0.2), alpha=0, optimizer=None
    ).fit(x, y)

    def ours(logs):
        variance, lengthscale, noise = jnp.exp(logs)
        return jc.log_marginal_likelihood(
            jc.GP(kernels.Matern32(lengthscale, variance), noise), x, y
        )

    logs = theirs.kernel_.theta
    assert_close(
        jax.jit(jax.value_and_grad(ours))(logs), theirs.log_marginal_likelihood(logs, True)
    )


@pytest.mark.costly
def test_gradient_in_the_data_on_an_ill_conditioned_matrix(rng):
    x, y = rng.uniform(0, 3, (150, 2)), rng.normal(size=150) / 1000
    gp = jc.GP(kernels.RBF(), 1e-6)

    def plain(x, y):
        return jax.scipy.stats.multivariate_normal.logpdf(
            y, 0 * y, gp.kernel.matrix(x, x) + 1e-6 * jnp.eye(150)
        )

    ours = jax.jit(jax.grad(jc.log_marginal_likelihood, (1, 2)))(gp, x, y)
    assert_close(ours, jax.jit(jax.grad(plain, (0, 1)))(x, y), tolerance=1e-6)


def test_mauna_loa_at_the_published_values(read_data, x64_off):
    assert jc.log_marginal_likelihood(*mauna_loa(read_data)) == pytest.approx(-108.633, abs=1e-3)


@pytest.mark.costly
def test_meuse_ordinary_kriging(read_data, x64_off):
    data, grid = read_data("meuse.csv"), read_data("meuse_grid.csv")
    gp = jc.GP(kernels.Spherical(897.0209, 0.59060780), 0.05066243, jc.Trend(0))
    result = jc.predict(jc.posterior(gp, data[["x", "y"]], np.log(data["zinc"])), grid, noisy=True)
    summaries = [
        [f(np.asarray(x, float)) for f in (np.min, np.median, np.mean, np.max)]
        for x in (result.mean, result.variance)
    ]
    expected = [
        [4.7765547, 5.5728839, 5.7072287, 7.4399911],
        [0.0854949, 0.1621838, 0.1853319, 0.5002756],
    ]
    np.testing.assert_allclose(summaries, expected, atol=1e-6, rtol=0)
