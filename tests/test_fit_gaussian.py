"""Maximum likelihood for tables with gaps, with JAX's default settings."""

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import FactorAnalysis

import jaxcond as jc
from tests.reference import assert_close, imputed

pytestmark = pytest.mark.usefixtures("x64_off")


def test_a_monotone_pattern_has_a_closed_form(rng, dtype):
    x = rng.normal(size=60) + 50
    y = np.where(x < 50, 1e4 * (2 * x + rng.normal(size=60)), np.nan)
    seen = ~np.isnan(y)
    slope, intercept = np.polyfit(x[seen], y[seen], 1)
    own = np.var(y[seen] - slope * x[seen])
    fit = jc.fit_gaussian(np.column_stack([x, y]).astype(dtype))
    assert fit.converged
    tolerance = 1e-6 if dtype == np.float64 else 1e-2
    np.testing.assert_allclose(
        fit.model.mean, [x.mean(), intercept + slope * x.mean()], rtol=tolerance
    )
    expected = x.var() * np.outer([1, slope], [1, slope]) + np.diag([0, own])
    np.testing.assert_allclose(fit.model.cov, expected, rtol=tolerance)
    score = -30 * np.log(2 * np.pi * np.e * x.var()) - seen.sum() / 2 * np.log(
        2 * np.pi * np.e * own
    )
    assert_close(fit.log_likelihood, score, dtype)


def test_a_constant_column_and_a_total_are_usable(rng):
    parts = rng.normal(size=(60, 2))
    complete = np.column_stack([parts, parts.sum(1), np.full(60, 0.1)])
    table = complete.copy()
    table[np.arange(20), np.arange(20) % 4] = np.nan
    fit = jc.fit_gaussian(table)
    assert fit.converged
    assert "exact linear relation" in str(fit)
    assert_close(jc.impute(fit.model, table).mean, complete, tolerance=1e-4)


def test_a_column_of_timestamps_keeps_its_digits(rng):
    seconds = rng.uniform(0, 10, 60)
    table = np.column_stack([1.7e9 + seconds, seconds + 0.01 * rng.normal(size=60)])
    table[:5, 1] = np.nan
    filled = jc.impute(jc.fit_gaussian(table).model, table)
    np.testing.assert_allclose(filled.mean[:5, 1], seconds[:5], atol=0.02)


def test_a_factor_model_matches_scikit_learn(rng):
    table = (
        rng.normal(size=(60, 2)) @ rng.normal(size=(2, 80)) + rng.normal(size=(60, 80))
    ) * rng.uniform(1, 9, 80)
    theirs = FactorAnalysis(2, tol=1e-9, svd_method="lapack").fit(table)
    fit = jc.fit_gaussian(table, rank=2)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(60 * theirs.score(table), abs=1e-3)
    assert_close(jc.Gaussian(0, fit.model.structure).cov, theirs.get_covariance(), tolerance=1e-3)

    table[rng.random(table.shape) < 0.2] = np.nan
    fit = jc.fit_gaussian(table, rank=2)
    form = fit.model.structure
    cov = form.factor @ form.factor.T + np.diag(form.diagonal)
    assert_close(fit.log_likelihood, sum(imputed(fit.model.mean, cov, row)[2] for row in table))
    with pytest.raises(ValueError, match="rank="):
        jc.fit_gaussian(table)


def test_nearly_collinear_columns_reach_the_closed_form(rng):
    """With gaps in one column only, the maximum is a regression on the complete rows."""
    start = 1.7e9 + rng.uniform(0, 3e7, 500)
    end = np.where(np.arange(500) < 150, np.nan, start + rng.normal(600, 60, 500))
    fit = jc.fit_gaussian(np.column_stack([start, end]))
    line = np.polynomial.Polynomial.fit(start[150:], end[150:], 1)
    variance = jc.impute(fit.model, [start[0], np.nan]).variance[1]
    assert variance == pytest.approx(np.mean((end - line(start))[150:] ** 2), rel=1e-3)
    assert fit.converged
    assert not fit.notes


def test_bad_tables_and_short_runs(rng):
    with pytest.raises(ValueError, match="Column 'b' has no values"):
        jc.fit_gaussian(pd.DataFrame({"a": [1, 2, 3], "b": [None] * 3}))
    with pytest.raises(ValueError, match="Column 1 holds infinity"):
        jc.fit_gaussian([[1, 2], [2, np.inf], [4, 1]])
    with pytest.raises(ValueError, match="`b` must be"):
        jc.fit_gaussian(pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}))
    table = np.where(rng.random((60, 2)) < 0.3, np.nan, rng.normal(size=(60, 2)))
    assert not jc.fit_gaussian(table, steps=2).converged


def test_cholesterol(read_data):
    fit = jc.fit_gaussian(read_data("cholesterol.csv"))
    np.testing.assert_allclose(fit.model.mean, [253.9286, 230.6429, 222.2371], atol=1e-4)
    upper = [2194.9949, 1454.6173, 835.3973, 2127.158, 1515.4584, 1952.2182]
    np.testing.assert_allclose(fit.model.cov[np.triu_indices(3)], upper, rtol=2e-5)
    assert fit.log_likelihood == pytest.approx(-376.915465, abs=1e-6)


def test_apple(read_data):
    fit = jc.fit_gaussian(read_data("apple.csv"))
    np.testing.assert_allclose(fit.model.mean, [14.7222, 49.3333], atol=1e-4)
    np.testing.assert_allclose(fit.model.cov, [[89.534, -90.697], [-90.697, 114.695]], atol=1e-3)
    assert fit.log_likelihood == pytest.approx(-101.785632, abs=1e-6)


def test_bfi(read_data):
    fit = jc.fit_gaussian(read_data("bfi.csv").iloc[:, :25])
    assert fit.log_likelihood == pytest.approx(-111941.2470, abs=1e-4)


def test_stock_returns(read_data):
    fit = jc.fit_gaussian(
        read_data("stock_prices.csv").drop(columns="date").pct_change(fill_method=None)[1:]
    )
    assert fit.converged
    assert np.linalg.eigvalsh(fit.model.cov).min() > 0
