"""scikit-learn, NumPyro and matplotlib."""

import pickle

import jax
import matplotlib
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS, Predictive
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import jaxcond as jc
from jaxcond import plot
from jaxcond.extras import needs_extra
from jaxcond.numpyro import GaussianDistribution
from jaxcond.sklearn import GaussianImputer, GPRegressor
from tests.reference import assert_close, compilations

matplotlib.use("Agg")
COV = np.array([[1, 0.8], [0.8, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [GPRegressor(), GaussianImputer()], ids=repr)
def test_estimator_checks(estimator, x64_off):
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


def test_dates_mean_the_same_in_any_unit(x64_off):
    table = pd.DataFrame({"day": pd.date_range("2020", periods=30), "level": np.arange(30.0) ** 2})
    y = np.sin(np.arange(30) / 3)
    model = GPRegressor(jc.kernels.RBF(3e5, dims=0), 1e-8, optimize=False).fit(table, y)
    for unit in "s", "ns":
        predicted = model.predict(table.astype({"day": f"datetime64[{unit}]"}))
        np.testing.assert_allclose(predicted, y, atol=1e-4)
    table.loc[15, "day"] = pd.NaT
    filled = GaussianImputer().fit_transform(table)[15, 0]
    assert filled == pytest.approx(pd.Timestamp("2020-01-16").timestamp(), abs=3 * 86_400)


@pytest.mark.costly
def test_a_pipeline_in_a_grid_search(rng, x64_off):
    table = pd.DataFrame(rng.multivariate_normal([1e6, 0], COV, 60), columns=["a", "b"])
    y = np.sin(table["a"]) + 1e5
    table.iloc[::7, 1] = np.nan
    pipeline = make_pipeline(GaussianImputer(), GPRegressor(starts=3)).set_output(
        transform="pandas"
    )
    options = {"gpregressor__kernel": [jc.kernels.Constant(), jc.kernels.RBF([1, 1])]}
    search = GridSearchCV(pipeline, options, cv=2, error_score="raise").fit(table, y)
    restored = pickle.loads(pickle.dumps(search.best_estimator_))
    assert list(restored[-1].feature_names_in_) == ["a", "b"]
    mean, deviation = restored.predict(table, return_std=True)
    np.testing.assert_allclose(mean, y, atol=1e-3, rtol=0)
    assert np.all(deviation < 1e-2)
    with compilations() as counts:
        for rows in 41, 47, 53:
            restored.fit(table[:rows], y[:rows]).predict(table[:rows])
    assert not counts


def test_multiple_imputation(rng, x64_off):
    table = rng.multivariate_normal([0, 0], COV, 2000)
    table[1000:, 1] = np.nan
    filled = GaussianImputer(sample_posterior=True, random_state=0).fit_transform(table)
    assert_close(np.cov(filled.T), COV, tolerance=0.1)


@pytest.mark.costly
def test_nuts_with_gaps_matches_the_conjugate_posterior():
    x = np.array([[1, np.nan], [np.nan, 2], [0.5, 1.5]])

    def model(x, mask):
        mean = numpyro.sample("mean", GaussianDistribution(jc.Gaussian(0, np.eye(2))))
        numpyro.sample("x", GaussianDistribution(jc.Gaussian(mean, COV), mask), obs=x)

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0), x, ~np.isnan(x))
    cov = np.linalg.inv(2 * np.eye(2) + np.linalg.inv(COV))
    draws = mcmc.get_samples()["mean"]
    assert_close(
        (draws.mean(0), np.cov(draws.T)),
        (cov @ (np.array([1, 2]) + np.linalg.solve(COV, x[2])), cov),
        tolerance=0.12,
    )
    assert Predictive(model, num_samples=4)(jax.random.key(1), None, ~np.isnan(x))["x"].shape == (
        4,
        3,
        2,
    )


def test_pictures_show_the_numbers(rng):
    gp, X = jc.GP(jc.kernels.RBF(), 0.1), rng.uniform(0, 3, (20, 2))
    post, grid = jc.posterior(gp, X[:, 0], X[:, 1]), np.linspace(0, 3, 20)
    ax = plot.band(post, grid[::-1])
    assert_close(ax.lines[1].get_ydata(), jc.predict(post, grid).mean)
    assert plot.history(jc.Fit(gp, -1.0, True, np.array([-3, -1])), ax) is ax

    post = jc.posterior(gp, X, X[:, 0])
    corner = plot.field(post).collections[0].get_array()[0, 0]
    assert_close(corner, jc.predict(post, X.min(0)).mean[0])

    joint, _, segment, _ = plot.ellipses(jc.Gaussian(0, COV), [0], [1]).lines
    assert joint.get_xdata().max() == pytest.approx(5.991**0.5, rel=1e-3)
    assert segment.get_ydata().max() == pytest.approx(0.8 + 1.96 * 0.6, rel=1e-3)


def test_a_missing_extra_gives_the_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'), needs_extra("plot"):
        __import__("a_package_that_is_not_installed")
