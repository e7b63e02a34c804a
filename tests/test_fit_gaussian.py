"""Maximum likelihood for tables with gaps, with JAX's default settings."""

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import FactorAnalysis

import jaxcond as jc
from tests.reference import assert_close, imputed, slow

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


def correlated(rng, rows, gaps=0.0):
    """Return three columns, so that the tests share compiled code."""
    table = rng.normal(size=(rows, 3)) + rng.normal(size=(rows, 1))
    return np.where(rng.random(table.shape) < gaps, np.nan, table)


def log_likelihood(model, table):
    form = model.structure
    low_rank = isinstance(form, jc.LowRank)
    cov = form.factor @ form.factor.T + np.diag(form.diagonal) if low_rank else form.matrix
    return sum(imputed(model.mean, cov, row)[2] for row in table)


@pytest.mark.parametrize("share", [0.01, 0.3, 1])
@pytest.mark.parametrize("rows", [2, 40])
def test_shrinkage_of_a_complete_table_has_a_closed_form(rng, rows, share):
    table = correlated(rng, rows) * [1, 10, 100] + 5
    cov, fit = np.cov(table.T, ddof=0), jc.fit_gaussian(table, shrinkage=share)
    expected = (1 - share) * cov + share * np.diag(np.diag(cov))
    assert_close((fit.model.mean, fit.model.cov), (table.mean(0), expected))
    assert fit.converged


def test_shrunk_factors_are_those_of_the_shrunk_covariance(rng):
    """One factor can match any three positive correlations that obey its inequalities."""
    table = correlated(rng, 60) * [1, 2, 3]
    cov, form = np.cov(table.T, ddof=0), jc.fit_gaussian(table, 1, shrinkage=0.3).model.structure
    actual = form.factor @ form.factor.T + np.diag(form.diagonal)
    assert_close(actual, 0.7 * cov + 0.3 * np.diag(np.diag(cov)), tolerance=1e-4)


@pytest.mark.parametrize("rank", [None, 1])
@pytest.mark.parametrize("shrinkage", [0.2, 1, "auto"])
def test_shrinkage_ignores_units_and_order_and_reports_the_true_likelihood(rng, rank, shrinkage):
    table, units, order = correlated(rng, 40, 0.2), np.array([1e-6, -3, 1e5]), [2, 0, 1]
    fit = jc.fit_gaussian(table, rank, shrinkage=shrinkage)
    other = jc.fit_gaussian(((table + 7) * units)[:, order], rank, shrinkage=shrinkage)
    assert fit.converged
    assert fit.notes == other.notes
    assert_close(other.model.mean / units[order] - 7, fit.model.mean[order], tolerance=1e-4)
    assert_close(fit.log_likelihood, log_likelihood(fit.model, table))
    jacobian = np.sum(~np.isnan(table) * np.log(abs(units)))
    assert other.log_likelihood == pytest.approx(fit.log_likelihood - jacobian, abs=1e-4)


def test_the_chosen_shrinkage_is_noted_and_can_be_passed_back(rng):
    table = correlated(rng, 20, 0.2)
    fit = jc.fit_gaussian(table, shrinkage="auto")
    chosen = float(fit.notes[0].removesuffix(".").split("shrinkage=")[1])
    assert 0 < chosen < 1
    assert_close(jc.fit_gaussian(table, shrinkage=chosen).model, fit.model)


def test_a_long_table_needs_no_shrinkage(rng):
    table = correlated(rng, 500, 0.1)
    assert_close(jc.fit_gaussian(table, shrinkage="auto").model, jc.fit_gaussian(table).model)


def test_a_column_with_two_values_is_independent(rng):
    table = pd.DataFrame(correlated(rng, 40), columns=["a", "b", "c"])
    table.loc[2:, "b"] = np.nan
    with pytest.raises(ValueError, match=r"columns \[.*'b'.*\] together.*shrinkage="):
        jc.fit_gaussian(table)
    fit = jc.fit_gaussian(table, shrinkage="auto")
    assert "['b'] have too few values" in fit.notes[0]
    assert_close(fit.model.cov[1], np.array([0, table["b"].var(ddof=0), 0]))
    assert_close(fit.log_likelihood, log_likelihood(fit.model, table.to_numpy()))


@pytest.mark.parametrize("rank", [None, 2])
def test_too_few_rows_name_the_remedy(rng, rank):
    with pytest.raises(ValueError, match=r"3 rows cannot determine.*shrinkage="):
        jc.fit_gaussian(correlated(rng, 3), rank)


@pytest.mark.parametrize("shrinkage", [-0.1, 1.5, np.nan, "cv", None, True, [0.1, 0.2]])
def test_bad_shrinkage(shrinkage):
    with pytest.raises(ValueError, match="`shrinkage` must be a number from 0 to 1"):
        jc.fit_gaussian(np.eye(3), shrinkage=shrinkage)


@pytest.mark.parametrize("dtype", [np.float64, slow(np.float32)])
def test_a_factor_may_explain_a_column_entirely(rng, dtype):
    """The other two columns are then independent regressions on it."""
    a, b, noise = rng.normal(size=(3, 60))
    table = np.column_stack([a + b + 0.1 * noise, a, b - 0.3 * a])
    fit = jc.fit_gaussian(table.astype(dtype), rank=1)
    cov = np.cov(table.T, ddof=0)
    variances = [cov[0, 0], *(np.diag(cov) - cov[0] ** 2 / cov[0, 0])[1:]]
    best = -30 * np.log(2 * np.pi * np.e * np.array(variances)).sum()
    assert fit.log_likelihood == pytest.approx(best, abs=1e-4 if dtype == np.float64 else 0.05)
    assert fit.converged
    assert fit.notes == ("The factors explain the columns [0] entirely.",)


@pytest.mark.slow
def test_the_steps_of_a_factor_fit_do_not_grow_with_the_columns(rng):
    table = rng.normal(size=(1000, 5)) @ rng.normal(size=(5, 800)) + rng.normal(size=(1000, 800))
    table[rng.random(table.shape) < 0.1] = np.nan
    narrow, wide = (jc.fit_gaussian(table[:, :size], rank=5) for size in (50, 800))
    assert narrow.converged
    assert wide.converged
    assert len(wide.history) < 2 * len(narrow.history) < 60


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


@pytest.mark.costly
def test_stock_returns(read_data):
    fit = jc.fit_gaussian(
        read_data("stock_prices.csv").drop(columns="date").pct_change(fill_method=None)[1:]
    )
    assert fit.converged
    assert np.linalg.eigvalsh(fit.model.cov).min() > 0
