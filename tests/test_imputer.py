"""`GaussianImputer` on short tables, and the coverage of its intervals, with default settings."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.impute import SimpleImputer

import jaxcond as jc
from jaxcond.sklearn import GaussianImputer
from tests.reference import assert_close, compilations, random_cov, slow

pytestmark = pytest.mark.usefixtures("x64_off")

IMPUTATIONS = 20
RANKS = [None, slow(1)]


def with_total(rng, rows):
    parts = rng.normal(size=(rows, 2))
    return np.column_stack([parts, parts.sum(1)])


def with_gaps(rng, table, rate):
    return np.where(rng.random(table.shape) < rate, np.nan, table)


def sampler(**options):
    return GaussianImputer(sample_posterior=True, **{"random_state": 0} | options)


def imputations(imputer, table, count=IMPUTATIONS):
    return np.array([imputer.transform(table) for _ in range(count)])


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("rows", [1, 2, 3, 6])
@pytest.mark.costly
def test_a_short_table_is_imputed(rng, rows, rank):
    table = with_total(rng, rows)
    table[range(min(rows, 3)), range(min(rows, 3))] = np.nan
    seen = ~np.isnan(table)
    for imputer in GaussianImputer(rank), sampler(rank=rank):
        result = imputer.fit_transform(table)
        assert np.isfinite(result).all()
        np.testing.assert_array_equal(result[seen], table[seen])


@pytest.mark.parametrize("values", [0, 1, 2])
@pytest.mark.costly
def test_a_scarce_column_gets_its_mean_and_leaves_a_total_exact(rng, values):
    complete = np.column_stack([with_total(rng, 30), rng.normal(5, 1, 30)])
    table = complete.copy()
    table[values:, 3] = table[range(9), np.arange(9) % 3] = np.nan
    result = GaussianImputer().fit_transform(table)
    assert_close(result[:, :3], complete[:, :3], tolerance=1e-6)
    assert_close(result[:, 3], SimpleImputer(keep_empty_features=True).fit_transform(table)[:, 3])


@pytest.mark.costly
def test_draws_keep_an_exact_total(rng):
    table = with_total(rng, 30)
    table[range(9), np.arange(9) % 3] = table[-1, :2] = np.nan
    draws = imputations(sampler().fit(table), table)
    assert_close(draws[..., :2].sum(-1), draws[..., 2], tolerance=1e-5)
    assert draws[:, -1, 0].std() > 0.3  # it is √½ under the true model


@pytest.mark.slow
@pytest.mark.parametrize("rank", [None, 2])
def test_more_columns_than_rows_beat_the_mean(rng, rank):
    complete = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 50)) + 0.3 * rng.normal(size=(20, 50))
    table = with_gaps(rng, complete, 0.1)
    ours, mean = (
        x.fit_transform(table) - complete for x in (GaussianImputer(rank), SimpleImputer())
    )
    assert np.linalg.norm(ours) < np.linalg.norm(mean) / 2


@pytest.mark.parametrize("keep", [True, False])
def test_names_and_indicators_are_scikit_learn_s(rng, keep):
    table = pd.DataFrame(rng.normal(size=(30, 3)), range(5, 35), ["a", "b", "c"])
    table["b"] = table.loc[:9, "c"] = np.nan
    ours, theirs = (
        kind(keep_empty_features=keep, add_indicator=True).set_output(transform="pandas").fit(table)
        for kind in (GaussianImputer, SimpleImputer)
    )
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())
    columns = ["a", "missingindicator_b", "missingindicator_c"]
    expected = table[["a"]].join(table[["b", "c"]].isna().add_prefix("missingindicator_") * 1.0)
    pd.testing.assert_frame_equal(ours.transform(table)[columns], expected)


def test_errors_name_the_columns():
    table = pd.DataFrame({"a": [1, 2, 4, 3], "b": [1, 5, None, None]})
    with pytest.raises(ValueError, match=r"columns \['a', 'b'\] together"):
        GaussianImputer(shrinkage=0).fit(table)


@pytest.mark.parametrize("rank", RANKS)
def test_draws_are_fresh_and_their_sequence_is_reproducible(rng, rank):
    table = with_gaps(rng, with_total(rng, 30) + rng.normal(size=(30, 3)), 0.2)
    imputer = sampler(rank=rank).fit(table)
    first, stored = imputer.transform(table), pickle.dumps(imputer)
    with compilations() as counts:
        later = imputations(imputer, table, 3)
    assert not counts
    assert len(np.unique(later[:, np.isnan(table)])) == 3 * np.isnan(table).sum()
    assert b"jaxcond.fitting" not in stored
    np.testing.assert_array_equal(imputations(pickle.loads(stored), table, 3), later)
    np.testing.assert_array_equal(clone(imputer).fit_transform(table), first)
    np.testing.assert_array_equal(imputer.fit_transform(table), first)
    assert not np.array_equal(sampler(rank=rank, random_state=1).fit_transform(table), first)


def test_a_pickle_from_before_shrinkage_prints_clones_and_draws(rng):
    table = with_gaps(rng, rng.normal(size=(30, 3)), 0.2)
    state = {"rank": None, "sample_posterior": True, "random_state": 0, "n_features_in_": 3}
    old = GaussianImputer.__new__(GaussianImputer)
    old.__setstate__(state | {"fit_": jc.fit_gaussian(table)})
    assert "shrinkage=0" in repr(old)
    assert_close(clone(old).fit(table).fit_, old.fit_)
    with pytest.warns(UserWarning, match="Fit it again"):
        assert not np.array_equal(*imputations(old, table, 2))


def test_draws_for_a_new_row_follow_the_regression_s_prediction_interval(rng):
    """With gaps in one column only, the exact law is Student's, and far out it is much wider."""
    table = with_total(rng, 30) + rng.normal(size=(30, 3))
    table[12:, 2], new = np.nan, np.array([1, 4, -4])
    draws = imputations(sampler(shrinkage=0).fit(table), [[*new[1:], np.nan]], 600)[:, 0, 2]
    design = np.column_stack([np.ones(12), table[:12, :2]])
    slopes, (squares,), *_ = np.linalg.lstsq(design, table[:12, 2])
    variance = squares / 9 * (1 + new @ np.linalg.solve(design.T @ design, new))
    assert stats.kstest(draws, stats.t(9, new @ slopes, variance**0.5).cdf).pvalue > 1e-3


def rubin_covers(estimates, variances, truth, freedom):
    """Rubin's 95% interval, with Barnard and Rubin's degrees of freedom."""
    between = (1 + 1 / IMPUTATIONS) * estimates.var(0, ddof=1)
    total = variances.mean(0) + between
    observed = (freedom + 1) / (freedom + 3) * freedom * (1 - between / total)
    freedom = 1 / ((between / total) ** 2 / (IMPUTATIONS - 1) + 1 / observed)
    return abs(estimates.mean(0) - truth) < stats.t.ppf(0.975, freedom) * total**0.5


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "dependence"), [(None, 0), (None, 1.5), (1, 1.5)])
def test_rubin_s_intervals_cover_a_mean_and_a_slope(rng, rank, dependence):
    covered = []
    for seed in range(1000):  # for a standard error of 0.7%
        x, noise = rng.normal(size=(2, 100))
        missing = dependence * x + rng.logistic(size=100) > -0.5
        table = np.column_stack([x, np.where(missing, np.nan, 0.6 * x + 0.8 * noise)])
        y = imputations(sampler(rank=rank, random_state=seed).fit(table), table)[..., 1]
        line = stats.linregress(np.broadcast_to(x, y.shape), y, axis=1)
        estimates = np.column_stack([y.mean(1), line.slope])
        variances = np.column_stack([y.var(1, ddof=1) / 100, line.stderr**2])
        covered.append(rubin_covers(estimates, variances, [0, 0.6], 98))
    np.testing.assert_allclose(np.mean(covered, 0), 0.95, atol=0.02)


def factor_cov(rng):
    factor = rng.normal(size=(50, 5))
    return factor @ factor.T + np.diag(rng.uniform(0.5, 2, 50))


STRUCTURES = {
    "factor": factor_cov,
    "autoregressive": lambda rng: 0.9 ** abs(np.arange(50) - np.arange(50)[:, None]),
    "wishart": lambda rng: random_cov(rng, 50),
}


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "rate"), [(None, 0.1), (None, 0.3), (5, 0.2)])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_intervals_cover_the_missing_values_of_a_wide_table(rng, structure, rank, rate):
    """Half of the rows are new."""
    complete = rng.multivariate_normal(np.zeros(50), STRUCTURES[structure](rng), 400)
    table = with_gaps(rng, complete, rate)
    imputer = sampler(rank=rank).fit(table[:200])
    draws, given = imputations(imputer, table), jc.impute(imputer.fit_.model, table)
    width = stats.t.ppf(0.975, IMPUTATIONS - 1) * (1 + 1 / IMPUTATIONS) ** 0.5
    for centre, radius in (
        (draws.mean(0), width * draws.std(0, ddof=1)),
        (given.mean, 1.96 * given.variance**0.5),
    ):
        assert 0.93 < np.mean((abs(complete - centre) < radius)[np.isnan(table)]) < 0.97
