"""Fits in raw units, with users' own kernels and without noise, and the truth of their notes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcond as jc
from jaxcond.fitting import result
from jaxcond.kernels import RBF, Brownian, Coregional, Kernel, Linear, Matern12, Periodic, positive
from tests.reference import slow

pytestmark = pytest.mark.usefixtures("x64_off")

U = np.linspace(0, 1, 30)
ERRORS = 0.1 * np.random.default_rng(0).normal(size=30)
RISE, WAVE = 20 + 5 * U + ERRORS, np.sin(9 * U) + ERRORS
NOW, YEAR = 1.7e9, 3.15e7


def predicted(model, X, y, new):
    return jc.predict(jc.posterior(model, X, y), new)


# Origins


@pytest.mark.parametrize("span", [YEAR, 3600])
@pytest.mark.parametrize("starts", [None, 1])
def test_a_line_on_dates_is_the_least_squares_line(span, starts):
    fit = jc.fit(jc.GP(Linear()), NOW + span * U, RISE, starts=starts)
    mean = predicted(fit.model, NOW + span * U, RISE, NOW + span * U).mean
    np.testing.assert_allclose(mean, np.polyval(np.polyfit(U, RISE, 1), U), atol=1e-3)
    assert fit.converged


def test_lines_on_dates_under_vmap():
    dates, ys = NOW + YEAR * U, np.stack([RISE, -RISE])
    fits = jax.jit(jax.vmap(lambda y: jc.fit(jc.GP(Linear()), dates, y, starts=1)))(ys)
    model = jax.tree.map(lambda x: np.asarray(x[1], float), fits.model)
    mean = predicted(model, dates, -RISE, dates).mean
    np.testing.assert_allclose(mean, -np.polyval(np.polyfit(U, RISE, 1), U), atol=1e-3)


@pytest.mark.slow
def test_a_plane_on_map_coordinates(rng):
    offsets = rng.uniform(0, 1000, (30, 2))
    X, y = offsets + np.array([5e5, 5e6]), 20 + offsets @ [0.005, -0.002] + ERRORS
    basis = np.column_stack([np.ones(30), offsets])
    mean = predicted(jc.fit(jc.GP(Linear()), X, y).model, X, y, X).mean
    np.testing.assert_allclose(mean, basis @ np.linalg.lstsq(basis, y)[0], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "truth"),
    [
        (Linear() + Periodic(), 20 + 5 * U + np.sin(25 * U)),
        (Linear() * Periodic(), 20 + 5 * U * np.sin(25 * U)),
        (Linear() * Linear(), 20 + 5 * U**2),
    ],
)
def test_sums_and_products_on_dates_match_centred_inputs(kernel, truth):
    dates, y = NOW + YEAR * U, truth + ERRORS
    fit, twin = (jc.fit(jc.GP(kernel), X, y) for X in (dates, U - 0.5))
    assert fit.log_likelihood > twin.log_likelihood - 0.01  # a product's origin is fitted too
    np.testing.assert_allclose(predicted(fit.model, dates, y, dates).mean, truth, atol=0.25)


@pytest.mark.slow
def test_an_origin_that_the_caller_means_is_kept():
    assert jc.fit(jc.GP(Linear(origin=3)), U, RISE).model.kernel.origin == 3
    assert jc.fit(jc.GP(Linear()), 100 + U, RISE, fixed="origin").model.kernel.origin is None
    assert jc.fit(jc.GP(Linear()), U, RISE).model.kernel.origin is None


def test_a_file_with_an_origin_needs_one_in_the_template(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "line.eqx", jc.GP(Linear(origin=[NOW])))
    assert jc.load(tmp_path / "line.eqx", jc.GP(Linear(origin=[0]))).kernel.origin == NOW
    with pytest.raises(ValueError, match="more arrays"):
        jc.load(tmp_path / "line.eqx", jc.GP(Linear()))


@pytest.mark.slow
def test_a_random_walk_on_dates_does_not_depend_on_its_origin(rng):
    dates, y = NOW + 3600 * U, 20 + np.cumsum(0.1 * rng.normal(size=30)) + ERRORS
    fit, twin = (jc.fit(jc.GP(Brownian(origin=x), mean=jc.Trend()), dates, y) for x in (0, NOW - 1))
    assert fit.log_likelihood == pytest.approx(twin.log_likelihood, abs=1e-3)


# Kernels that declare no units


def on_globe(point):
    longitude, latitude = jnp.radians(point)
    ring = jnp.cos(latitude) * jnp.stack([jnp.cos(longitude), jnp.sin(longitude)])
    return 6371 * jnp.append(ring, jnp.sin(latitude))


class Chordal(Kernel):
    kilometres: float = positive(1.0)
    variance: float = 1.0

    def evaluate(self, x1, x2):
        squared = jnp.sum((on_globe(x1) - on_globe(x2)) ** 2)
        return self.variance * jnp.exp(-squared / (2 * self.kilometres**2))


class Global(Kernel):
    inner: Kernel

    def evaluate(self, x1, x2):
        return self.inner.evaluate(on_globe(x1), on_globe(x2))


@pytest.mark.parametrize(
    ("kernel", "twin"),
    [
        (Chordal(), RBF()),
        pytest.param(Global(RBF(np.ones(3))), RBF(np.ones(3)), marks=pytest.mark.slow),
    ],
)
@pytest.mark.costly
def test_lengths_in_kilometres_on_inputs_in_degrees(kernel, twin, rng):
    degrees = rng.uniform([-90, -60], [90, 60], (30, 2))
    with jax.enable_x64(True):
        positions = np.asarray(jax.vmap(on_globe)(degrees))
    y = 300 + 50 * (np.sin(positions / 4000).sum(1) + ERRORS)
    fit, expected = jc.fit(jc.GP(kernel), degrees, y), jc.fit(jc.GP(twin), positions, y)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)
    assert not fit.notes


class Rate(Kernel):
    amplitude: float = 1.0
    rate: float = 1.0

    def evaluate(self, x1, x2):
        return self.amplitude**2 * jnp.exp(-jnp.sum((self.rate * (x1 - x2)) ** 2) / 2)


class Squared(Kernel):
    area: float = positive(1.0)
    precision: float = positive(1.0)

    def evaluate(self, x1, x2):
        return jnp.exp(-jnp.sum((x1 - x2) ** 2) / (2 * self.area)) / self.precision


class Logarithms(Kernel):
    log_length: float = 0.0
    log_variance: float = 0.0

    def evaluate(self, x1, x2):
        return jnp.exp(self.log_variance - jnp.sum(((x1 - x2) / jnp.exp(self.log_length)) ** 2) / 2)


class Redundant(Kernel):
    inner: Kernel
    stretch: float = 1.0
    variance: float = positive(1.0, "variance")

    def evaluate(self, x1, x2):
        return self.variance * self.inner.evaluate(x1 / self.stretch, x2 / self.stretch)


@pytest.mark.parametrize(
    "kernel", [Rate(), slow(Squared()), slow(Logarithms()), slow(Redundant(RBF()))]
)
def test_undeclared_scales_are_found_in_any_units(kernel):
    expected = jc.fit(jc.GP(RBF()), U, WAVE).log_likelihood
    for X, unit in (NOW + YEAR * U, 1e5), (1e-5 * U, 1e-4):
        score = jc.fit(jc.GP(kernel), X, unit * WAVE).log_likelihood
        assert score + 30 * np.log(unit) == pytest.approx(expected, abs=1e-3)


# No noise


def test_noise_free_repeats_count_once_unless_they_disagree():
    gp, x = jc.GP(RBF(), 0), np.linspace(0, 10, 8)
    repeats = np.append(x, x[[3, 3, 5]])
    fit = jc.fit(gp, repeats, np.sin(repeats))
    expected = jc.log_marginal_likelihood(fit.model, x, np.sin(x))
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-3)
    assert fit.model.noise == 0
    assert not fit.notes
    for gap in 0, 1e-12:
        with pytest.raises(ValueError, match="No function that the kernel allows"):
            jc.fit(gp, np.append(x, x[3] + gap), np.append(np.sin(x), 2))


@pytest.mark.parametrize("count", [30, slow(120)])
def test_noise_free_points_too_close_to_tell_apart_are_interpolated(count):
    x, new = np.linspace(0, 3, count), np.linspace(0.01, 2.99, 7)
    fit = jc.fit(jc.GP(RBF(), 0), x, np.sin(x))
    np.testing.assert_allclose(predicted(fit.model, x, np.sin(x), new).mean, np.sin(new), atol=1e-6)
    assert "too close to tell apart" in str(fit)


def test_rounding_does_not_stand_in_for_a_noise_that_was_set_to_zero():
    model = jc.fit(jc.GP(RBF(), 0), U, WAVE).model
    np.testing.assert_allclose(predicted(model, U, WAVE, U).mean, WAVE, atol=1e-6)


@pytest.mark.slow
def test_many_noise_free_points_converge():
    x = np.linspace(0, 10, 120)
    fit = jc.fit(jc.GP(RBF()), x, np.sin(x))
    assert fit.converged
    assert "noise-free" in str(fit)


# Notes


@pytest.mark.slow
def test_meuse_with_few_values_of_a_second_metal(read_data):
    meuse = read_data("meuse.csv")
    parts = meuse.assign(output=0, z=meuse["zinc"]), meuse[::4].assign(output=1, z=meuse["lead"])
    table = np.vstack([part[["x", "y", "output", "z"]] for part in parts]).astype(float)
    gp = jc.GP(Matern12(dims=(0, 1)) * Coregional(2), mean=jc.Trend())
    fit = jc.fit(gp, table[:, :3], np.log(table[:, 3]))
    assert fit.converged
    assert "no effect" not in str(fit)
    assert "noise-free" not in str(fit)


@pytest.mark.slow
def test_an_output_without_data_is_named():
    X = np.column_stack([U, 2 * (np.arange(30) % 2)])
    fit = jc.fit(jc.GP(RBF(dims=0) * Coregional(3)), X, WAVE, starts=2)
    assert "no data for output 1," in str(fit)


def test_idle_columns_make_one_note(rng):
    X = np.column_stack([U, rng.normal(size=(30, 2))])
    (note,) = jc.fit(jc.GP(RBF([0.3, 1e4, 1e4])), X, WAVE, starts=1).notes
    assert note.startswith("kernel.lengthscale[1] and kernel.lengthscale[2] ran off")
    assert "no effect" in note


def test_a_long_lengthscale_that_carries_the_signal_is_not_called_idle():
    fit = jc.fit(jc.GP(RBF(1e3, 1e7), 0.01), U, RISE, starts=1, steps=1)
    assert fit.notes == ("kernel.lengthscale ran off far beyond the data's extent.",)


# Optimisers and progress


@pytest.mark.parametrize(
    "optimizer",
    [
        slow(optax.contrib.sophia(0.05)),
        slow(optax.contrib.sam(optax.adam(0.05), optax.sgd(0.01))),
        optax.partition({"all": optax.adam(0.1)}, "all"),
    ],
)
def test_optimisers_with_needs_of_their_own_reach_the_optimum(optimizer):
    fit, expected = (jc.fit(jc.GP(RBF(0.3)), U, WAVE, x, starts=1) for x in (optimizer, None))
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.01)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lookahead(optax.adam(0.1), 5, 0.5), "one flat vector"),
        (optax.partition({"a": optax.adam(0.1)}, {"kernel": "a"}), "one flat vector"),
        (optax.polyak_sgd(), "stood still or went uphill"),
        (optax.set_to_zero(), "stood still or went uphill"),
    ],
)
def test_optimisers_that_cannot_work_are_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(jc.GP(RBF(1.0, 1e-4), 1e-4), U, WAVE / 100, optimizer, steps=20, starts=1)


def test_a_log_gets_no_bar_and_the_count_covers_every_run(capsys, monkeypatch):
    monkeypatch.setattr(result, "QUIET_SECONDS", 0)
    fit = jc.fit(jc.GP(RBF()), U, WAVE)
    assert not capsys.readouterr().err
    assert fit.steps > 2 * len(fit.history)
    assert f"converged in {fit.steps} steps" in str(fit)
    single = jc.fit(jc.GP(RBF()), U, WAVE, starts=1, progress=True)
    assert "steps" in capsys.readouterr().err
    assert single.steps == len(single.history)
