"""A program takes the paths of the platform that it is lowered for, and they all agree."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import jaxcond as jc
from bench import accuracy, counter
from jaxcond import kernels, solvers
from jaxcond.boundary.platform import shaped_for
from jaxcond.linalg.entrywise import entrywise
from jaxcond.linalg.tuning import MIN_LANE_ROWS
from tests.reference import assert_close, conditional, random_cov, slow
from tests.test_conformance import FLAT, FUNCTIONS, STRUCTURES, dense, unpack


@pytest.fixture
def gpu_paths():
    with shaped_for("gpu"):
        yield


def conformance_cases():
    for structure in STRUCTURES:
        for function in FUNCTIONS:
            quick = structure == "dense" and function in ("condition", "log_density")
            yield (structure, function) if quick else slow(structure, function)


@pytest.mark.parametrize(("structure", "function"), list(conformance_cases()))
def test_a_batch_on_an_accelerator_conforms(structure, function, rng, gpu_paths):
    def actual(mean, x, *parts):
        return FUNCTIONS[function][0](jc.Gaussian(mean, STRUCTURES[structure](*parts)), x)

    def formula(mean, x, *parts):
        return FUNCTIONS[function][1](mean, dense(*parts), x)

    def with_slopes(function):
        def member(flat):
            values, pull_back = jax.vjp(lambda flat: function(*unpack(flat)), flat)
            return values, pull_back(values)

        return jax.jit(jax.vmap(member))(batch)

    batch = 0.6 * rng.normal(size=(MIN_LANE_ROWS, len(FLAT)))
    assert_close(with_slopes(actual), with_slopes(formula))


@pytest.mark.slow
@pytest.mark.parametrize("path", accuracy.PATHS)
def test_an_accelerator_s_error_is_near_lapack_s(path, dtype, gpu_paths):
    for condition in accuracy.CONDITIONS[dtype]:
        ours, lapack = accuracy.errors(path, condition, dtype)
        assert np.all(ours <= accuracy.MAX_RATIO * lapack), condition


def test_a_bad_member_of_an_accelerator_s_batch_spoils_no_other(rng, gpu_paths):
    cov, x = random_cov(rng, 4, (20,)), rng.normal(size=(20, 2))
    expected = conditional(np.zeros((20, 4)), cov, [3, 1], x)
    cov[0, 0, 1] += 1
    cov[1, 2, 2] = np.nan
    cov[2] *= -1
    rest = jax.jit(lambda cov, at: jc.condition(jc.Gaussian(0, cov), at, x))(cov, np.array([3, 1]))
    assert np.isnan(rest.mean[:3]).all()
    assert np.isnan(rest.cov[:3]).all()
    assert_close((rest.mean[3:], rest.cov[3:]), (expected[0][3:], expected[1][3:]))


def test_entrywise_is_vmap_even_for_steps_that_it_cannot_split(rng):
    def function(matrix, vector):
        product = jnp.stack([matrix.T[0] * vector, np.eye(3)[1] * vector[::-1]])
        return product, jnp.cumsum(matrix, 1) - jnp.sort(vector)[None], vector[:0]

    batches = jnp.array(rng.normal(size=(5, 3, 3))), jnp.array(rng.normal(size=(5, 3)))
    assert_close(entrywise(function, *batches), jax.vmap(function)(*batches))


def series(rng, count):
    t = np.sort(rng.uniform(0, 1, count))
    return t, np.sin(9 * t) + 0.1 * rng.normal(size=count)


def by_scikit_learn(kernel, X, y, scales):
    """Return the likelihood, and its slopes in the logarithms of `scales`."""
    kernel = scales[0] * kernel(scales[1]) + sk.WhiteKernel(scales[2])
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(X.reshape(len(X), -1), y)
    return model.log_marginal_likelihood(kernel.theta, eval_gradient=True)


def by_jaxcond(kernel, X, y, scales, solver=None):
    def likelihood(logs, scales):
        variance, lengthscale, noise = scales * jnp.exp(logs)
        gp = jc.GP(kernel(lengthscale, variance), noise, solver=solver)
        return jc.log_marginal_likelihood(gp, X, y)

    return jax.jit(jax.value_and_grad(likelihood))(jnp.zeros(3), np.array(scales))


def matern32(lengthscale):
    return sk.Matern(lengthscale, nu=1.5)


@pytest.mark.costly
@pytest.mark.parametrize(("solver", "columns"), [(solvers.Exact(), 3), (solvers.StateSpace(), 1)])
def test_an_accelerator_s_likelihood(solver, columns, rng, gpu_paths):
    X, y, scales = rng.uniform(0, 9, (900, columns)), rng.normal(size=900), (1.3, 2, 0.1)
    actual = by_jaxcond(kernels.Matern32, X, y, scales, solver)
    assert_close(actual, by_scikit_learn(matern32, X, y, scales))


def test_redundant_inducing_points_give_the_exact_likelihood(rng):
    (t, y), scales = series(rng, 60), (1, 0.2, 1e-4)
    actual = by_jaxcond(kernels.RBF, t, y, scales, solvers.Inducing(rng.choice(t, 200)))
    assert_close(actual, by_scikit_learn(sk.RBF, t, y, scales), tolerance=1e-8)


# Lowering


@jax.jit
@jax.vmap
def conditioned(cov, x):
    return jc.condition(jc.Gaussian(0, cov), [0, 1], x).mean


@jax.jit
@jax.grad
def series_slope(lengthscale, t):
    return jc.log_marginal_likelihood(jc.GP(kernels.Matern12(lengthscale)), t, jnp.sin(t))


def longest_loop(function, shapes, platform):
    traced = function.trace(*(jax.ShapeDtypeStruct(shape, float) for shape in shapes))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    return max(map(int, re.findall(r"cond \{\n.*constant dense<(\d+)>", text)), default=0)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(conditioned, [(10**6, 4, 4), (10**6, 2)]), (series_slope, [(), (10**6,)])],
    ids=["condition", "series"],
)
def test_loops_follow_the_platform_that_is_lowered_for(function, shapes, on_cpu):
    assert longest_loop(function, shapes, "cpu") >= 1000
    assert longest_loop(function, shapes, "cuda") < 100


def test_a_program_for_several_platforms_runs(rng, x64_off):
    cov, x = np.float32(random_cov(rng, 3, (20,))), np.float32(rng.normal(size=(20, 2)))

    def both(cov, x):
        return conditioned(cov, x), by_jaxcond(kernels.RBF, x, x[:, 0], (1, 1, 0.1))

    exported = jax.export.export(jax.jit(both), platforms=["cuda", "cpu", "tpu"])(cov, x)
    mean = conditional(np.zeros((20, 3)), cov, [0, 1], x)[0]
    expected = mean, by_scikit_learn(sk.RBF, x, x[:, 0], (1, 1, 0.1))
    assert_close(jax.export.deserialize(exported.serialize()).call(cov, x), expected, np.float32)


PROGRAM = """
import hashlib, jax, jax.numpy as jnp, jaxcond as jc

def loss(cov, x):
    g = jc.Gaussian(0, cov)
    batch = jc.Gaussian(x, cov * (1 + x[:, :1, None] ** 2))
    post = jc.posterior(jc.GP(jc.kernels.RBF(cov[0, 0]), 0.1, jc.Trend(1)), x[:60], x[:60, 0])
    results = (
        jc.impute(g, x).mean, jc.impute(g, x).variance, jc.log_density(g, x, x > 0),
        jc.observe(batch, cov[:2], x[:, :2], 0.1), jc.kl_divergence(batch, g),
        jc.log_marginal_likelihood(post.gp, x[:60], x[:60, 0]), jc.predict(post, x).variance,
    )
    return sum(leaf.sum() for leaf in jax.tree.leaves(results))

traced = jax.jit(jax.value_and_grad(loss)).trace(jnp.eye(4), jnp.ones((9000, 4)))
text = traced.lower(lowering_platforms=("cpu", "cuda")).as_text()
print(hashlib.sha256(text.encode()).hexdigest())
"""


@pytest.mark.costly
def test_a_program_does_not_depend_on_the_hash_seed():
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", PROGRAM], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(digests) == 1


COMPILED = """
%product (a: f32[6,5], b: f32[5,7]) -> f32[6,7] {
  %a = f32[6,5]{1,0} parameter(0)
  %b = f32[5,7]{1,0} parameter(1)
  ROOT %c = f32[6,7]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
%usual (x: f32[6,5]) -> f32[6,7] {
  %x = f32[6,5]{1,0} parameter(0)
  ROOT %y = f32[6,7]{1,0} fusion(%x, %x), kind=kCustom, calls=%product
}
%rare (x: f64[3,3]) -> f64[3,3] {
  %x = f64[3,3]{1,0} parameter(0)
  ROOT %y = (f64[3,3]{0,1}, s32[]) custom-call(%x), custom_call_target="cusolver_potrf_ffi"
}
%body (x: s32[]) -> s32[] {
  ROOT %y = s32[] conditional(%x), branch_computations={%usual, %rare}
}
ENTRY %main (x: s32[]) -> s32[] {
  %y = s32[] while(%x), body=%body, backend_config={"known_trip_count":{"n":"10"}}
  ROOT %z = s32[] while(%y), body=%body
}
"""


def test_the_census_counts_a_program_s_steps():
    usual = {"launches": 10, "waits": 11, "written": 10 * 6 * 7 * 4, "flops": 10 * 2 * 6 * 5 * 7}
    assert counter.count(COMPILED) == usual
    assert counter.count(COMPILED, rare=True) == usual | {"written": 10 * 76, "flops": 90}


# A device without float64


@pytest.fixture
def tpu(monkeypatch, x64_off):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")


def test_a_table_with_unix_times_fits_without_float64(rng, tpu):
    table = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 3)) * [20, 1e-25, 1] + [1.7e9, 0, 0]
    fit, deviation = jc.fit_gaussian(table), table.std(0)
    assert_close((fit.model.mean - table.mean(0)) / deviation, np.zeros(3), np.float32)
    correlation = fit.model.cov / np.outer(deviation, deviation)
    assert_close(correlation, np.corrcoef(table.T), np.float32)
    volume = np.linalg.slogdet(2 * np.pi * np.e * np.cov(table.T, ddof=0))[1]
    assert_close(fit.log_likelihood, -len(table) / 2 * volume, tolerance=1e-5)


def test_integer_times_on_a_device_without_float64_keep_their_digits(tpu):
    times = jnp.array([[1_700_000_000], [1_700_000_004]])
    assert_close(jc.fit_gaussian(times).model.variance, np.array([4]), np.float32)


def test_the_algebra_keeps_the_digits_of_host_data_without_float64(tpu):
    g = jc.Gaussian([1.7e9, 0], [[4, 1], [1, 1]])
    np.testing.assert_array_equal(jc.impute(g, [1.7e9 + 2, np.nan]).mean, [1.7e9 + 2, 0.5])


@pytest.mark.costly
def test_a_process_fits_in_any_units_without_float64(rng, tpu):
    t, y = series(rng, 60)
    with jax.default_device("cpu"):
        expected = jc.fit(jc.GP(kernels.RBF()), t, y).log_likelihood
    for second, unit in (3600, 1), (1e18, 1), (1, 1e-12), (1, 1e15):
        fit = jc.fit(jc.GP(kernels.RBF()), 1.7e9 + second * t, unit * y)
        assert fit.log_likelihood + len(y) * np.log(unit) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("solver", [solvers.StateSpace(), slow(solvers.Exact())], ids=repr)
def test_float32_slopes_are_right_in_extreme_units(solver, rng, x64_off):
    t, y = series(rng, 40)
    score, slopes = by_scikit_learn(matern32, t, y, (1, 0.25, 0.01))
    for unit in 1e-14, 1e14:
        scales = unit**2, 0.25e17, 0.01 * unit**2
        with jc.working_dtype("float32"):
            actual = by_jaxcond(kernels.Matern32, 1e17 * t, unit * y, scales, solver)
        assert_close(actual, (score - len(y) * np.log(unit), slopes), np.float32)


class Biased(kernels.RBF):
    def evaluate(self, x1, x2):
        return super().evaluate(x1, x2) + 4


def test_float32_rescales_a_kernel_whose_variance_is_only_a_part(rng, tpu):
    t, y = series(rng, 30)
    model = GaussianProcessRegressor(25 * sk.RBF(0.3) + 4, alpha=1, optimizer=None)
    expected = model.fit(t[:, None], y).log_marginal_likelihood_value_
    assert_close(jc.log_marginal_likelihood(jc.GP(Biased(0.3, 25)), t, y), expected, np.float32)


@pytest.mark.parametrize(
    ("function", "X", "y", "message"),
    [
        (jc.posterior, 1e7 * np.arange(-2, 3), np.arange(5), "many lengthscales.*has no float64"),
        (jc.fit, np.arange(5), 1e-20 * np.arange(5), "Change the units"),
    ],
)
def test_no_message_advises_what_was_done_already(function, X, y, message, tpu):
    with pytest.raises(ValueError, match=message) as error:
        function(jc.GP(kernels.RBF()), X, y)
    assert not re.search("Centre|working_dtype|x64", str(error.value))
