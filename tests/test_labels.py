"""Tables as people hold them: names, orders, gaps and dates, with JAX's default settings."""

import datetime
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxcond as jc
from jaxcond.kernels import RBF, Coregional, Matern32
from jaxcond.numpyro import GaussianDistribution
from jaxcond.sklearn import GaussianImputer, GPRegressor
from tests.reference import assert_close, compilations, conditional, imputed, log_normal

pytestmark = pytest.mark.usefixtures("x64_off")

NAMES = ["height", "weight", "age"]
MEAN = np.array([1.75, 75.0, 40.0])
COV = np.array([[1, 0.7, 0.1], [0.7, 1, 0.3], [0.1, 0.3, 1]]) * np.outer(*[[0.1, 12, 9]] * 2)
ROWS = np.random.default_rng(0).multivariate_normal(MEAN, COV, 32)
GAPPY = np.where(np.random.default_rng(1).random(ROWS.shape) < 0.15, np.nan, ROWS)
Y = np.sin(ROWS[:, 1] / 10) + ROWS[:, 2] / 20 + np.random.default_rng(2).normal(0, 0.1, 32)
SHUFFLE = [2, 0, 1]
MODEL = jc.GP(RBF([0.3, 20, 30]), 0.05)

LIBRARIES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": lambda columns: pl.DataFrame(columns, nan_to_null=True),
    "pyarrow": lambda columns: pa.table(
        {k: pa.array(x, from_pandas=True) for k, x in columns.items()}
    ),
}


def frame(values, order=(0, 1, 2), library="pandas"):
    return LIBRARIES[library]({NAMES[at]: values[:, at] for at in order})


def masked(values):
    return np.ma.masked_equal(np.nan_to_num(values, nan=-9999), -9999)


def gaussian():
    return jc.Gaussian(MEAN, COV, names=NAMES)


def post():
    return jc.posterior(MODEL, frame(ROWS), Y)


def moments(result):
    return result.mean, result.variance


def fitted(solver=None):
    return jc.prepare(MODEL.replace(solver=solver), frame(ROWS))


# Each takes a maker of tables. Those in `BY_COLUMN` answer with the table's own columns.
BY_COLUMN = {
    "impute": lambda table: moments(jc.impute(gaussian(), table(GAPPY))),
    "leave_one_out": lambda table: jc.leave_one_out(gaussian(), table(ROWS)),
    "fit_gaussian": lambda table: moments(jc.fit_gaussian(table(GAPPY)).model),
    "imputer": lambda table: GaussianImputer().fit(table(GAPPY)).transform(table(GAPPY)),
}
OTHERS = {
    "log_density": lambda table: jc.log_density(gaussian(), table(ROWS)),
    "mask": lambda table: jc.log_density(gaussian(), table(GAPPY), table(~np.isnan(GAPPY))),
    "Gaussian": lambda table: moments(jc.Gaussian(table(ROWS), COV, names=NAMES)),
    "affine": lambda table: moments(jc.affine(gaussian(), table(ROWS[:2]))),
    "observe": lambda table: moments(jc.observe(gaussian(), table(ROWS[:2]), [7e3, 8e3], 50.0)),
    "numpyro": lambda table: GaussianDistribution(gaussian(), table(~np.isnan(GAPPY))).log_prob(
        GAPPY
    ),
    "likelihood": lambda table: jc.log_marginal_likelihood(fitted(), table(ROWS), Y),
    "fit": lambda table: jc.fit(fitted(), table(ROWS), Y, starts=1).model.kernel.lengthscale,
    "posterior": lambda table: jc.predict(jc.posterior(fitted(), table(ROWS), Y), ROWS).mean,
    "predict": lambda table: moments(jc.predict(post(), table(ROWS + 0.05))),
    "update": lambda table: jc.predict(jc.update(post(), table(ROWS[:2] + 0.1), Y[:2]), ROWS).mean,
    "paths": lambda table: jc.sample_paths(jax.random.key(0), post(), 2, 8)(table(ROWS)),
    "kernel": lambda table: MODEL.kernel(frame(ROWS), table(ROWS)),
    "inducing": lambda table: jc.log_marginal_likelihood(
        MODEL.replace(solver=jc.solvers.Inducing(table(ROWS[:4]))), frame(ROWS), Y
    ),
    "regressor": lambda table: (
        GPRegressor(RBF(20.0), optimize=False).fit(table(ROWS), Y).predict(table(ROWS))
    ),
}


@pytest.mark.parametrize("function", BY_COLUMN | OTHERS)
def test_every_kind_of_table_gives_the_same_answer(function):
    call = (BY_COLUMN | OTHERS)[function]
    expected = call(np.asarray)
    assert_close(call(masked), expected)
    assert_close(call(lambda values: list(masked(values))), expected)
    if function in BY_COLUMN:
        expected = jax.tree.map(lambda x: x[..., SHUFFLE], expected)
    for library in LIBRARIES:
        actual = call(lambda values, library=library: frame(values, SHUFFLE, library))
        assert_close(
            actual, expected, tolerance=1e-6 if "fit" in function or function == "imputer" else None
        )


def test_imputing_a_shuffled_frame_matches_the_formula():
    filled = jc.impute(gaussian(), frame(GAPPY, SHUFFLE))
    assert filled.names == ("age", "height", "weight")
    assert_close(filled.mean, np.array([imputed(MEAN, COV, row)[0][SHUFFLE] for row in GAPPY]))
    table = frame(GAPPY, SHUFFLE)
    scores = jc.log_density(gaussian(), table, ~np.isnan(table.to_numpy()))
    assert_close(scores, np.array([imputed(MEAN, COV, row)[2] for row in GAPPY]))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_gaussian_takes_names_and_matches_its_parts(library):
    cov = frame(COV[SHUFFLE], SHUFFLE, library)
    g = jc.Gaussian(pd.Series(MEAN, NAMES), cov)
    assert g.names == pickle.loads(pickle.dumps(g)).names == g.factored().names == tuple(NAMES)
    assert_close((g.mean, g.cov), (MEAN, COV))
    assert jc.Gaussian(0, cov).names == ("age", "height", "weight")
    with pytest.raises(ValueError, match="another order"):
        jc.Gaussian(pd.Series(MEAN, NAMES), jc.Precision(cov))


def test_rows_and_columns_of_a_covariance_are_matched():
    cov = pd.DataFrame(COV, NAMES, NAMES)
    assert_close(jc.Gaussian(0, cov.iloc[SHUFFLE]).cov, COV)
    assert_close(jc.schur_complement(cov.iloc[SHUFFLE], ["age"]), conditional(MEAN, COV, [2], 0)[1])
    form = jc.LowRank(cov.iloc[:, :1], pd.Series([3, 1, 2], ["age", "height", "weight"]))
    assert_close(jc.Gaussian(0, form).variance, COV[:, 0] ** 2 + np.array([1, 2, 3]))


def test_coordinates_are_chosen_by_name():
    g, values = gaussian(), {"age": 30, "height": 1.9}
    expected = conditional(MEAN, COV, [2, 0], np.array([30, 1.9]))
    mask = pd.Series({"weight": False, "age": True, "height": True})
    for arguments in [
        (["age", "height"], [30, 1.9]),
        (values,),
        (pd.Series(values),),
        (["height", "age"], pd.Series(values)),
        ([0, 2], values | {"name": "unused"}),
        (mask, values),
    ]:
        rest = jc.condition(g, *arguments)
        assert rest.names == ("weight",)
        assert_close((rest.mean, rest.cov), expected)
    traced = jax.jit(jax.vmap(lambda g, age: jc.condition(g, values | {"age": age}), (None, 0)))
    assert traced(g, jnp.array([30.0])).names == ("weight",)
    assert_close(traced(g, jnp.array([30.0])).mean[0], expected[0], np.float32)
    pair = jc.marginal(g, ["age", "height"])
    assert (pair.names, pair.mean.tolist()) == (("age", "height"), [40, 1.75])
    assert jc.mutual_information(g, "height", "weight") == pytest.approx(-np.log(1 - 0.49) / 2)
    assert abs(jc.kl_divergence(jc.marginal(g, SHUFFLE), g)) < 1e-12


def test_a_labelled_map_matches_its_rows_too():
    matrix = pd.DataFrame([[0, 1, 0], [1, 0, 0]], ["scale", "ruler"], NAMES)[NAMES[::-1]]
    noise = pd.Series({"ruler": 0.01, "scale": 4.0})
    seen = jc.affine(gaussian(), matrix, pd.Series({"ruler": 1, "scale": 0}), noise)
    assert seen.names == ("scale", "ruler")
    assert_close(moments(seen), (np.array([75, 2.75]), np.array([148, 0.02])))
    g = jc.observe(gaussian(), matrix, {"ruler": 1.8, "scale": 70})
    assert g.names == tuple(NAMES)
    assert_close(g.mean[:2], np.array([1.8, 70]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: jc.impute(g, frame(GAPPY).rename(columns={"age": "years"})), r"lacks \['age'\]"),
        (lambda g: jc.log_density(g, frame(ROWS).assign(id=1)), r"also has \['id'\]"),
        (lambda g: jc.condition(g, {"wieght": 70}), "no column 'wieght'"),
        (lambda g: jc.marginal(g, ["age", "age"]), "repeated"),
        (lambda g: jc.marginal(jc.Gaussian(MEAN, COV), ["age"]), "names="),
        (lambda g: jc.Gaussian(MEAN, COV, names=["a", "b"]), "2 names for 3"),
        (lambda g: jc.kl_divergence(g, jc.Gaussian(MEAN, COV, [*"abc"])), "lacks"),
        (lambda g: jc.posterior(fitted(), frame(ROWS, [0, 1]), Y), r"lacks \['age'\]"),
        (lambda g: jc.posterior(jc.GP(RBF(dims="age")), ROWS, Y), "no names"),
        (lambda g: jc.posterior(MODEL, frame(ROWS), pd.Series(Y)[::-1]), "another order"),
        (
            lambda g: jc.posterior(jc.GP(RBF(), pd.Series(Y**2)[::-1]), frame(ROWS), Y),
            "another order",
        ),
        (lambda g: jc.update(post(), frame(ROWS), pd.Series(Y)[::-1]), "another order"),
        (lambda g: GPRegressor().fit(frame(ROWS), pd.Series(Y)[::-1]), "another order"),
        (lambda g: GaussianImputer().fit(frame(GAPPY)).transform(frame(GAPPY, SHUFFLE)), "order"),
    ],
)
def test_a_mismatch_is_an_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(gaussian())


def test_numbers_that_pandas_made_up_go_by_position():
    expected = log_normal(MEAN, COV, ROWS)
    assert_close(jc.log_density(gaussian(), pd.DataFrame(ROWS)), expected)
    numbered = jc.Gaussian(pd.Series(MEAN), pd.DataFrame(COV))
    assert_close(jc.log_density(numbered, frame(ROWS)), expected)
    assert_close(jc.log_density(numbered, pd.DataFrame(ROWS)[SHUFFLE]), expected)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_labelled_gaussian_is_a_carry(by_hand):
    def step(g, y):
        g = (
            jc.Gaussian(0.9 * g.mean, g.cov)
            if by_hand
            else jc.affine(g, 0.9 * np.eye(3), noise=1.0)
        )
        g = jax.lax.cond(y > 0, lambda: jc.observe(g, [0, 1, 0], y, 1.0), lambda: g)
        return g, g.mean

    ys = jnp.array([70.0, 0.0, 60.0])
    means = [jax.lax.scan(step, g, ys)[1] for g in (gaussian(), jc.Gaussian(MEAN, COV))]
    assert_close(*means)


def test_jit_tells_labels_apart_and_the_cores_do_not():
    first = jax.jit(lambda g: jc.marginal(g, [0]))
    unnamed = jax.jit(jc.Gaussian)(MEAN, COV)
    others = jc.Gaussian(unnamed.mean, unnamed.cov, [*"abc"])
    named = jc.Gaussian(unnamed.mean, unnamed.cov, NAMES)
    assert [first(g).names for g in (unnamed, named, others)] == [None, ("height",), ("a",)]
    jc.entropy(unnamed)
    with compilations() as counts:
        assert float(jc.entropy(named)) == float(jc.entropy(others))
    assert not counts


def test_dims_are_chosen_by_name():
    table = frame(ROWS, SHUFFLE).assign(site=np.arange(32) % 2)

    def model(first, second, site):
        inner = Matern32(20.0, dims=first) + RBF(30.0, dims=second)
        return jc.GP(inner * Coregional(2, dims=site), jc.PerOutput([0.1, 0.2], site))

    expected = jc.log_marginal_likelihood(model([2], 0, 3), table.to_numpy(), Y)
    assert_close(jc.log_marginal_likelihood(model(["weight"], "age", "site"), table, Y), expected)
    result = jc.fit(jc.GP(RBF([1, 1], dims=["weight", "age"])), table, Y, starts=1)
    assert result.model.names == ("age", "height", "weight", "site")
    assert result.model.kernel.dims == ("weight", "age")
    traced = jax.jit(jc.log_marginal_likelihood)(result.model, table.to_numpy(), Y)
    assert traced == pytest.approx(result.log_likelihood, abs=1e-3)
    assert "kernel.lengthscale[weight]" in str(result)


def test_lengths_are_matched_by_name():
    lengths, table = {"age": 30, "height": 0.3, "weight": 20}, frame(ROWS)
    for kernel in RBF(lengths), RBF(pd.Series(lengths)), RBF(lengths, dims=NAMES):
        assert_close(kernel(table), MODEL.kernel(ROWS))


def test_two_columns_with_one_name():
    table = pd.DataFrame({"a": ROWS[:, 0], "b": ROWS[:, 1], "c": pd.to_timedelta(ROWS[:, 2], "s")})
    table.columns = ["a", "a", "c"]
    assert_close(jc.impute(jc.fit_gaussian(table).model, table).mean, ROWS, tolerance=1e-8)


DAYS = pd.date_range("2020-01-01", periods=20)
LEVELS = 10 + np.sin(np.arange(20) / 3)
IN_TIME = jc.GP(RBF(datetime.timedelta(days=3)), 1e-10, 10.0)


@pytest.mark.parametrize(
    "seventh",
    [
        pl.DataFrame({"day": [DAYS[6]]}).cast(pl.Datetime("ns")),
        pl.DataFrame({"day": [datetime.date(2020, 1, 7)]}),
        pa.table({"day": pa.array([DAYS[6]], pa.timestamp("ms"))}),
        pd.DataFrame({"day": DAYS[6:7].as_unit("s"), "note": ["unused"]}),
        pd.period_range("2020-01-07", periods=1, freq="D"),
        pd.Series(DAYS[6:7].to_period("D")),
        np.ma.masked_array(DAYS[6:7].to_numpy()),
        [datetime.date(2020, 1, 7)],
        DAYS[6].tz_localize("UTC"),
        np.datetime64("2020-01-07"),
        DAYS[6].timestamp(),
    ],
    ids=lambda x: type(x).__name__,
)
def test_an_instant_is_the_same_in_any_form(seventh):
    table = pl.DataFrame({"day": DAYS.to_numpy()}).cast(pl.Datetime("us"))
    assert jc.predict(jc.posterior(IN_TIME, table, LEVELS), seventh).mean == pytest.approx(
        LEVELS[6]
    )


@pytest.mark.parametrize(
    ("zone", "query", "message"),
    [
        (None, 2020.0165, "far from the data"),
        (None, [20200107], "far from the data"),
        (None, DAYS[6].value, "far from the data"),
        (None, ["20200107"], "holds text"),
        (None, [pd.Timedelta(days=6)], "holds durations"),
        ("Asia/Tokyo", DAYS[6:7], "without a zone"),
        (None, DAYS[6:7].tz_localize("Asia/Tokyo"), "with a zone"),
    ],
)
def test_what_is_not_an_instant_is_an_error(zone, query, message):
    with pytest.raises(ValueError, match=message):
        jc.predict(jc.posterior(IN_TIME, DAYS.tz_localize(zone), LEVELS), query)


def test_plain_numbers_and_dates_meet_only_as_unix_seconds():
    seconds = DAYS.as_unit("s").astype("int64").to_numpy()
    assert_close(
        jc.predict(jc.posterior(IN_TIME, seconds, LEVELS), DAYS).mean, LEVELS, tolerance=1e-7
    )
    with pytest.raises(ValueError, match="earlier data held numbers"):
        jc.predict(jc.posterior(jc.GP(RBF()), 2020 + np.arange(20) / 366, LEVELS), DAYS)
    post = jc.posterior(IN_TIME, DAYS, LEVELS)
    assert np.isnan(jax.jit(lambda x: jc.predict(post, x).mean)(2020.0165))
    table = pd.DataFrame({"day": DAYS, "level": LEVELS})
    with pytest.raises(ValueError, match="far from the data"):
        jc.condition(jc.fit_gaussian(table).model, {"day": 2020.0165})


@pytest.mark.parametrize(
    "lags",
    [
        np.arange(3) * np.timedelta64(100, "ns"),
        [pd.Timedelta(100 * step, "ns") for step in range(3)],
        pl.Series(np.arange(3) * np.timedelta64(100, "ns")),
    ],
    ids=lambda x: type(x).__name__,
)
def test_short_durations_keep_their_digits(lags):
    assert_close(RBF(1e-7)(lags)[0], np.exp(-np.array([0, 0.5, 2])))


def test_times_that_float64_would_merge_are_refused():
    with pytest.raises(ValueError, match="Subtract a starting time"):
        RBF(1e-7)(np.datetime64("2020-01-01") + np.arange(3) * np.timedelta64(100, "ns"))


def test_a_fit_prints_lengths_in_time_as_durations(rng):
    result = jc.fit(IN_TIME.replace(noise=0.01), pd.Series(DAYS, name="day"), LEVELS, starts=1)
    assert f"{result.model.kernel.lengthscale / 86_400:.5g} days" in str(result)
    assert "weight" in str(jc.fit_gaussian(frame(GAPPY)))


def test_results_do_not_alias_the_callers_arrays():
    def build(mean, cov, lengthscale, noise, X, y, new):
        post = jc.posterior(jc.GP(RBF(lengthscale), noise), X, y)
        g = jc.Gaussian(mean, cov)
        forms = jc.Cholesky(cov), jc.Precision(cov), jc.LowRank(cov, mean)
        return g, jc.impute(g, X), jc.predict(post, new, noise=noise), post, *forms

    arrays = [x.copy() for x in (MEAN, COV, MEAN, Y**2, ROWS, Y, ROWS)]
    results = build(*arrays)
    before = jax.tree.map(np.array, results)
    for array in arrays:
        array += 100
    assert_close(*(jax.tree.map(lambda x: np.asarray(x, float), x) for x in (results, before)))
