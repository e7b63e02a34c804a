"""Fitting Gaussian processes, with JAX's default settings."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import jaxcond as jc
from jaxcond import kernels, solvers
from tests.reference import assert_close, mauna_loa, slow

pytestmark = pytest.mark.usefixtures("x64_off")

X = np.linspace(0, 10, 30)
Y = np.sin(X) + 0.2 * np.random.default_rng(0).normal(size=30)
DEFAULT = jc.GP(kernels.RBF())


@pytest.fixture(scope="module")
def best():
    """Return scikit-learn's optimum for a zero mean: the score, then the parameters."""
    model = GaussianProcessRegressor(
        sk.RBF() * sk.ConstantKernel() + sk.WhiteKernel(), alpha=0
    ).fit(X[:, None], Y)
    return model.log_marginal_likelihood_value_, *np.exp(model.kernel_.theta)


def summary(fit):
    return (
        fit.log_likelihood,
        fit.model.kernel.lengthscale,
        fit.model.kernel.variance,
        fit.model.noise,
    )


@pytest.mark.parametrize(
    "optimizer", [None, optax.adam(0.1), slow(optax.lbfgs()), slow(optax.sgd(1.0))]
)
def test_reaches_the_optimum(optimizer, best):
    fit = jc.fit(DEFAULT, X, Y, optimizer, fixed="mean", starts=1)
    assert_close(summary(fit), best, tolerance=2e-3)
    assert fit.converged
    assert fit.model.mean == 0
    assert fit.model.noise.dtype == np.float64
    assert np.all(np.diff(fit.history) >= 0)
    assert_close(jc.log_marginal_likelihood(fit.model, X, Y), fit.log_likelihood)


def test_units_and_offsets_do_not_matter():
    plain, raw = jc.fit(DEFAULT, X, Y), jc.fit(DEFAULT, 1e3 * X + 1.7e9, 1e-6 * Y + 5)
    score, lengthscale, variance, noise = summary(raw)
    rescaled = score + 30 * np.log(1e-6), lengthscale / 1e3, variance * 1e12, noise * 1e12
    assert_close(rescaled, summary(plain), tolerance=2e-3)
    assert "kernel.lengthscale" in str(raw)


def test_a_slow_wave_without_noise():
    x = np.linspace(0, 1e4, 30)
    fit = jc.fit(DEFAULT, x, np.sin(x / 500))
    prediction = jc.predict(jc.posterior(fit.model, x, np.sin(x / 500)), x[:-1] + 170)
    assert_close(prediction.mean, np.sin((x[:-1] + 170) / 500), tolerance=1e-3)
    assert fit.converged
    assert "noise-free" in str(fit)


@pytest.mark.parametrize(
    ("x", "y"), [(X, 0 * X + 3), (X, 0 * X), (0 * X, Y), ([1], [2]), ([1, 2], [2, 5])]
)
def test_degenerate_data_give_a_finite_model(x, y):
    model = jc.fit(DEFAULT, x, y).model
    prediction = jc.predict(jc.posterior(model, x, y), x)
    assert np.isfinite([*jax.tree.leaves(model), *prediction.variance]).all()
    assert abs(np.mean(prediction.mean) - np.mean(y)) < 1e-3


def test_reports_noise_limits_and_failure(rng):
    assert "pure noise" in str(
        jc.fit(DEFAULT, X, np.resize([1, -1], 30) + 0.1 * rng.normal(size=30))
    )
    short = jc.fit(DEFAULT, X, Y, steps=2, starts=1)
    assert not short.converged
    assert "NOT converge" in str(short)
    with pytest.raises(ValueError, match=r"`fixed` names 'lenghtscale'.*kernel\.lengthscale"):
        jc.fit(DEFAULT, X, Y, fixed="lenghtscale")
    with pytest.raises(ValueError, match="inputs hold NaN"):
        jc.fit(DEFAULT, np.where(X > 9, np.nan, X), Y)
    with pytest.raises(ValueError, match="nothing to fit"):
        jc.fit(DEFAULT, X, np.nan * Y)


def test_a_wild_optimiser_still_returns_a_model():
    fit = jc.fit(DEFAULT, X, Y, optax.sgd(1e4), steps=50, fixed="mean", starts=1)
    assert fit.log_likelihood >= jc.log_marginal_likelihood(DEFAULT, X, Y) - 1e-9


@pytest.mark.costly
def test_zero_and_per_point_noise_stay():
    assert jc.fit(jc.GP(kernels.RBF(0.3), 0), X, Y).model.noise == 0
    noise = np.linspace(0.02, 0.06, 30)
    fit = jc.fit(jc.GP(kernels.RBF(), noise), X, Y, fixed="kernel.variance")
    np.testing.assert_array_equal(fit.model.noise, noise)
    assert fit.model.kernel.variance == 1


@pytest.mark.costly
def test_many_series_under_vmap(best, dtype):
    ys = np.stack([Y, -Y, np.where(X > 9, np.inf, Y), np.nan * Y] * 7).astype(dtype)
    fits = jax.jit(jax.vmap(lambda y: jc.fit(DEFAULT, X.astype(dtype), y, fixed="mean", starts=1)))(
        ys
    )
    for row in 0, 25:
        assert_close([x[row] for x in summary(fits)], best, tolerance=1e-2)
    np.testing.assert_array_equal(fits.converged, [True, True, False, False] * 7)
    assert np.isnan(fits.log_likelihood[2:4]).all()


def test_an_objective_with_a_prior():
    def posterior_density(gp, X, y):
        return jc.log_marginal_likelihood(gp, X, y) - 1e4 * jnp.log(gp.kernel.lengthscale / 3) ** 2

    fit = jc.fit(DEFAULT, X, Y, objective=posterior_density)
    assert fit.model.kernel.lengthscale == pytest.approx(3, rel=0.01)
    assert_close(fit.log_likelihood, jc.log_marginal_likelihood(fit.model, X, Y))


class Bell(kernels.Kernel):
    width: float = kernels.positive(1.0, "input")
    height: float = kernels.positive(1.0, "variance")

    def evaluate(self, x1, x2):
        return self.height * jnp.exp(-jnp.sum((x1 - x2) ** 2) / (2 * self.width**2))


class Slope(eqx.Module):
    rate: float

    def __call__(self, x):
        return self.rate * x[0]


def test_a_kernel_and_a_mean_of_the_user_s_own(best):
    fit = jc.fit(jc.GP(Bell(), mean=Slope(0.0)), 100 * X, Y + 3 * X)
    assert fit.log_likelihood >= best[0]
    assert fit.model.mean.rate == pytest.approx(0.03, rel=0.05)
    assert fit.model.kernel.width == pytest.approx(100 * best[1], rel=0.1)


@pytest.mark.costly
def test_outputs_in_different_units_inform_each_other(rng):
    inputs = np.column_stack([np.tile(X, 2), np.repeat([0, 1], 30)])
    targets = np.concatenate(
        [Y, np.where(X < 6, 5000 - 1000 * np.sin(X) + 50 * rng.normal(size=30), np.nan)]
    )
    model = jc.fit(jc.GP(kernels.RBF(dims=0) * kernels.Coregional(2)), inputs, targets).model
    prediction = jc.predict(jc.posterior(model, inputs, targets), inputs[30:])
    np.testing.assert_allclose(prediction.mean, 5000 - 1000 * np.sin(X), atol=350)
    np.testing.assert_allclose(model.noise.values**0.5, [0.2, 50], rtol=0.4)


@pytest.mark.costly
def test_an_unknown_period_is_found(rng):
    x = rng.uniform(0, 400, 120)
    fit = jc.fit(
        jc.GP(kernels.Periodic()), x, np.sin(2 * np.pi * x / 17) + 0.3 * rng.normal(size=120)
    )
    assert fit.model.kernel.period == pytest.approx(17, rel=0.01)


@pytest.mark.parametrize(
    "solver", [solvers.Vecchia(10), solvers.Inducing(20), slow(solvers.StateSpace())]
)
@pytest.mark.costly
def test_other_solvers_find_the_noise(solver, rng):
    x = rng.uniform(0, 1e4, 2000)
    y = np.sin(x / 1000) + 0.1 * rng.normal(size=2000)
    fit = jc.fit(jc.GP(kernels.Matern52(), solver=solver), x, y)
    assert fit.model.noise == pytest.approx(0.01, rel=0.1)
    assert_close(jc.log_marginal_likelihood(fit.model, x, y), fit.log_likelihood)


@pytest.mark.costly
def test_nile_local_level():
    nile = sm.datasets.nile.load_pandas().data
    model = jc.fit(jc.GP(kernels.Brownian(), mean=jc.Trend(0)), nile["year"], nile["volume"]).model
    np.testing.assert_allclose([model.noise, model.kernel.variance], [15099, 1469.1], rtol=2e-3)


@pytest.mark.costly
def test_best_known_fit_of_diabetes():
    fit = jc.fit(jc.GP(kernels.RBF(np.ones(10))), *load_diabetes(return_X_y=True, scaled=False))
    assert fit.log_likelihood > -2398.07 - 0.5
    assert "ran off" in str(fit)


@pytest.mark.costly
def test_best_known_fit_of_weekly_co2():
    co2 = sm.datasets.co2.load_pandas().data["co2"][::5]
    assert jc.fit(DEFAULT, co2.index, co2).log_likelihood > -833.46 - 0.5


@pytest.mark.slow
def test_best_known_fit_of_concrete(read_data):
    table = read_data("uci_concrete.csv")
    assert (
        jc.fit(jc.GP(kernels.RBF(np.ones(8))), table.iloc[:, :8], table["y"]).log_likelihood
        > -3230.85 - 0.5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "longley",
        "stackloss",
        "engel",
        "ccard",
        "copper",
        "scotland",
        "sunspots",
        "statecrime",
    ],
)
def test_the_default_search_matches_many_starts(name):
    table = getattr(sm.datasets, name).load_pandas().data
    inputs, targets = table.iloc[:, :-1], table.iloc[:, -1]
    gp = jc.GP(kernels.Matern52(np.ones(inputs.shape[1])))
    default, reference = (jc.fit(gp, inputs, targets, starts=n).log_likelihood for n in (None, 100))
    assert default > reference - 0.5


@pytest.mark.costly
def test_mauna_loa(read_data):
    assert jc.fit(*mauna_loa(read_data), fixed=("period", "mean"), starts=1).log_likelihood > -108.5


def test_campaigns_far_apart_and_an_outlying_input(rng):
    t = np.concatenate([1.7e9 + 3e7 * k + 60 * np.arange(40) for k in range(3)])
    fit = jc.fit(DEFAULT, t, np.sin((t - 1.7e9) / 300) + 0.1 * rng.normal(size=120))
    assert fit.model.noise == pytest.approx(0.01, rel=0.4)
    fit = jc.fit(DEFAULT, 60 * np.append(X[:-1], 9999), Y)
    assert fit.model.noise == pytest.approx(0.04, rel=0.5)


class Line(eqx.Module):
    slope: float = 0.0
    intercept: float = 0.0

    def __call__(self, x):
        return self.slope * x[0] + self.intercept


def test_a_callable_mean_is_fitted_in_any_units():
    gp = jc.GP(kernels.RBF(), mean=Line())
    plain = jc.fit(gp, X, Y + 3 * X)
    for offset, unit in (2000, 1), (0, 1e6), (1e6, 1e-6):
        fit = jc.fit(gp, X + offset, unit * (Y + 3 * X))
        assert fit.converged
        assert fit.log_likelihood + 30 * np.log(unit) == pytest.approx(
            plain.log_likelihood, abs=1e-3
        )
        assert fit.model.mean.slope / unit == pytest.approx(plain.model.mean.slope, rel=1e-3)


def test_an_objective_in_tiny_units():
    def closeness(gp, X, y):
        return -1e-12 * jnp.log(gp.kernel.lengthscale / 3) ** 2

    fit = jc.fit(DEFAULT, X, Y, objective=closeness, starts=1)
    assert fit.model.kernel.lengthscale == pytest.approx(3, rel=1e-3)
    assert fit.history[0] == pytest.approx(-1e-12 * np.log(3) ** 2, abs=0, rel=1e-6)


@pytest.mark.costly
def test_an_objective_meets_only_the_solver_that_was_asked_for():
    def score(gp, X, y):
        assert isinstance(gp.solver, solvers.Vecchia)
        return jc.log_marginal_likelihood(gp, X, y)

    fit = jc.fit(jc.GP(kernels.RBF(), solver=solvers.Vecchia(5)), X, Y, objective=score)
    assert_close(fit.history[-1], fit.log_likelihood)
