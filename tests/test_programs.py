"""The library inside its callers' programs, under JAX's default settings."""

import copy
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpyro.contrib.control_flow import scan as numpyro_scan
from numpyro.infer.util import log_density as log_joint

import jaxcond as jc
from jaxcond import kernels, solvers
from jaxcond.numpyro import GaussianDistribution
from tests.reference import assert_close, conditional, gp_posterior, imputed, log_normal, slow

pytestmark = pytest.mark.usefixtures("x64_off")


def rounded(x):
    """Return float64 numbers that float32 holds exactly, so that a trace sees the same problem."""
    return np.asarray(x, np.float32).astype(np.float64)


def moments(g):
    return g.mean, g.variance


def total(tree):
    return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(tree))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def scanned(function, *args):
    return lax.scan(lambda _, each: (None, function(*each)), None, args)[1]


def mapped(function, *args):
    return jax.vmap(function)(*args)


def in_float64(function, *args):
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(function)(*args))


def assert_rounded_once(actual, expected, tolerance=2e-6):
    assert_close(actual, expected, tolerance=tolerance)
    for leaf in jax.tree.leaves(actual):
        assert isinstance(leaf, jax.Array)
        assert leaf.dtype == jnp.result_type(float)


def squared_exponential(a, b, lengthscale, variance):
    return variance * jnp.exp(-(((a[:, None] - b) / lengthscale) ** 2) / 2)


def matern32(a, b, lengthscale):
    r = 3**0.5 * abs(a[:, None] - b) / lengthscale
    return (1 + r) * np.exp(-r)


RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
COV = rounded([[2, 1, 0.5], [1, 2, 1], [0.5, 1, 2]])
ROWS = rounded(RNG.normal(size=(8, 3)))
T = rounded(np.linspace(0, 5, 8))
SERIES = rounded(np.sin(T + np.arange(4)[:, None]))
NEW = rounded([0.4, 2.2, 4.1])

# Each form gives the covariance `scale * COV`, up to rounding.
LOWER = np.linalg.cholesky(COV)
FORMS = {
    "dense": lambda scale: scale * COV,
    "cholesky": lambda scale: jc.Cholesky(scale**0.5 * LOWER),
    "precision": lambda scale: jc.Precision(np.linalg.inv(COV) / scale),
    "low_rank": lambda scale: jc.LowRank(
        scale**0.5 * np.linalg.cholesky(COV - 0.5 * np.eye(3)), scale * np.full(3, 0.5)
    ),
}
DENSE_FIRST = ["dense", *map(slow, list(FORMS)[1:])]
# With all the points as neighbours or as inducing points, each of these is exact at `T`.
SOLVERS = {
    "exact": solvers.Exact(),
    "state_space": solvers.StateSpace(),
    "vecchia": solvers.Vecchia(8),
    "inducing": solvers.Inducing(T[:, None]),
}
EXACT_FIRST = ["exact", *map(slow, list(SOLVERS)[1:])]


@functools.cache
def prepared(solver):
    return jc.prepare(jc.GP(kernels.Matern32(), 0.125, solver=SOLVERS[solver]), T).solver


def series_model(lengthscale, solver):
    return jc.GP(kernels.Matern32(lengthscale), 0.125, solver=solver)


def series_by_hand(lengthscale, y):
    """Return the log-likelihood, and the mean and the variance at `NEW`."""
    gram = matern32(T, T, lengthscale) + 0.125 * np.eye(len(T))
    cross = matern32(NEW, T, lengthscale)
    gain = np.linalg.solve(gram, cross.T).T
    return log_normal(0, gram, y), gain @ y, 1 - (gain * cross).sum(1)


def algebra(form, scale, x):
    """Call every function of the Gaussian algebra on one vector."""
    g, gap = jc.Gaussian(0.5 * x, FORMS[form](scale)), np.array([False, True, False])
    filled = jc.impute(g, jnp.where(gap, np.nan, x))
    return (
        moments(jc.condition(g, [0], x[:1])),
        moments(jc.marginal(g, [2, 0])),
        moments(jc.affine(g, COV[:2], noise=0.5)),
        moments(jc.observe(g, COV[:2], x[:2], 0.5)),
        moments(filled),
        jc.leave_one_out(g, x),
        jc.log_density(g, x),
        jc.log_density(g, x, ~gap),
        jc.entropy(g),
        jc.kl_divergence(g, jc.Gaussian(x, g.cov + np.eye(3))),
        jc.mutual_information(g, [0], [1, 2]),
        jc.sample(KEY, g),
        jc.schur_complement(g.cov, [1]),
        jc.block_inverse(jc.partition(g.cov, [1])),
    )


def algebra_by_row(form):
    return jax.vmap(functools.partial(algebra, form), (None, 0))


@functools.cache
def algebra_results(form):
    return jax.jit(algebra_by_row(form))(2.0, ROWS)


def regression(solver, lengthscale, y):
    gp = series_model(lengthscale, solver)
    return jc.log_marginal_likelihood(gp, T, y), *moments(jc.predict(jc.posterior(gp, T, y), NEW))


# Results that a transform has stacked


SCALES = np.array([1.0, 10, 100])


@pytest.mark.parametrize(
    ("stacking", "form", "rows"),
    [
        (mapped, "dense", 3),
        (mapped, "dense", 4),
        (scanned, "dense", 3),
        (mapped, "low_rank", 3),
        *(slow(mapped, form, 3) for form in ["cholesky", "precision"]),
        *(slow(scanned, form, 4) for form in FORMS),
    ],
)
def test_stacked_conditionals_keep_each_covariance_with_its_own_rows(stacking, form, rows):
    values, x = ROWS[:rows, :1], ROWS[:rows, 1:]
    stacked = stacking(lambda s: jc.condition(jc.Gaussian(0, FORMS[form](s)), [0], values), SCALES)
    mean, cov = stack([conditional(np.zeros(3), s * COV, [0], values) for s in SCALES])
    cov = np.broadcast_to(cov[:, None], (3, rows, 2, 2))
    assert_close(moments(stacked), (mean, np.einsum("...ii->...i", cov)), np.float32)
    assert_close(np.broadcast_to(stacked.cov, cov.shape), cov, np.float32)
    assert_close(jc.log_density(stacked, x), log_normal(mean, cov, x), np.float32)
    again = jc.condition(stacked, [0], x[:, :1])
    assert_close(
        (again.mean, again.variance[..., None]), conditional(mean, cov, [0], x[:, :1]), np.float32
    )


@pytest.mark.parametrize(
    ("stacking", "form"), [(mapped, "dense"), (scanned, "dense"), slow(mapped, "low_rank")]
)
def test_stacked_imputations_keep_each_covariance_with_its_own_rows(stacking, form):
    table = np.where(np.eye(3, dtype=bool), np.nan, ROWS[:3])
    stacked = stacking(lambda s: jc.impute(jc.Gaussian(0, FORMS[form](s)), table), SCALES)
    mean, cov, _ = stack([stack([imputed(np.zeros(3), s * COV, x) for x in table]) for s in SCALES])
    assert_close(
        (*moments(stacked), stacked.cov), (mean, np.einsum("...ii->...i", cov), cov), np.float32
    )


def test_a_shared_covariance_may_be_stacked_twice():
    def shared(scale):
        return jc.Gaussian(jnp.asarray(ROWS[:3]), scale * COV)

    assert shared(1.0).cov.shape == (3, 3)
    scales = SCALES[:, None] * [1, 2, 3]
    stacked = jax.vmap(jax.vmap(shared))(scales)
    assert_close(
        stacked.variance, np.broadcast_to(2 * scales[..., None, None], (3,) * 4), np.float32
    )


@pytest.mark.parametrize(
    ("stacking", "solver"),
    [(mapped, "exact"), (scanned, "exact"), *(slow(mapped, name) for name in list(SOLVERS)[1:])],
)
def test_stacked_posteriors_and_predictions_are_read_outside(stacking, solver):
    solver, lengthscales = prepared(solver), np.array([0.5, 1, 2])

    def member(lengthscale, y):
        post = jc.posterior(series_model(lengthscale, solver), T, y)
        return post, jc.predict(post, NEW)

    posts, predictions = stacking(member, lengthscales, SERIES[:3])
    expected = stack(
        [series_by_hand(*pair) for pair in zip(lengthscales, SERIES[:3], strict=True)]
    )[1:]
    assert_close(moments(predictions), expected, tolerance=1e-5)
    assert_close(moments(jc.predict(posts, NEW)), expected, tolerance=1e-5)
    assert_close(np.einsum("...ii->...i", predictions.cov), expected[1], tolerance=1e-5)


@pytest.mark.parametrize("steps", [3, 4])
def test_a_numpyro_scan_over_a_plate_has_the_log_joint_of_a_multivariate_normal(steps, rng):
    def model(normal, data):
        def step(previous, inputs):
            scale, observed = inputs
            with numpyro.plate("units", 3):
                return numpyro.sample("x", normal(0.5 * previous, scale * COV), obs=observed), None

        numpyro_scan(step, jnp.zeros((3, 3)), (jnp.arange(1.0, steps + 1) ** 2, data))

    data = jnp.asarray(rng.normal(size=(steps, 3, 3)))
    normals = [
        lambda mean, cov: GaussianDistribution(jc.Gaussian(mean, cov)),
        numpyro.distributions.MultivariateNormal,
    ]
    assert_close(*(log_joint(model, (normal, data), {}, {})[0] for normal in normals), np.float32)


# The caller's shard_map


def four_devices():
    return jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))


def on_shards(function, out_specs):
    """Map `function(parameter, rows)` with a replicated parameter, and `check_vma` on."""
    return jax.shard_map(
        function, mesh=four_devices(), in_specs=(P(), P("rows")), out_specs=out_specs
    )


@pytest.mark.parametrize("form", DENSE_FIRST)
def test_the_algebra_runs_inside_shard_map(form):
    actual = jax.jit(on_shards(algebra_by_row(form), P("rows")))(2.0, ROWS)
    assert_close(actual, algebra_results(form), np.float32)


def test_a_batch_of_rows_with_gaps_is_imputed_inside_shard_map():
    table = np.where(np.eye(3, dtype=bool)[np.arange(8) % 3], np.nan, ROWS)

    def fill(cov, rows):
        g = jc.Gaussian(0, cov)
        return *moments(jc.impute(g, rows)), jc.log_density(g, rows, ~jnp.isnan(rows))

    mean, cov, score = stack([imputed(np.zeros(3), COV, row) for row in table])
    expected = mean, np.einsum("...ii->...i", cov), score
    assert_close(jax.jit(on_shards(fill, P("rows")))(COV, table), expected, np.float32)


@pytest.mark.parametrize("solver", ["exact", "state_space", slow("vecchia"), slow("inducing")])
def test_processes_run_inside_shard_map(solver):
    function = jax.vmap(functools.partial(regression, prepared(solver)), (None, 0))
    actual = jax.jit(on_shards(function, P("rows")))(1.5, SERIES)
    assert_close(actual, stack([series_by_hand(1.5, y) for y in SERIES]), tolerance=1e-5)


@pytest.mark.slow
def test_fits_updates_and_paths_run_inside_shard_map():
    def function(lengthscale, y):
        fit = jc.fit(series_model(lengthscale, None), T, y, fixed="noise", starts=1)
        post = jc.update(jc.posterior(series_model(lengthscale, None), T, y), NEW, y[:3])
        return fit.log_likelihood, jc.cross_validate(post), jc.sample_paths(KEY, post, 2, 8)(NEW)

    function = jax.vmap(function, (None, 0))
    actual = jax.jit(on_shards(function, P("rows")))(1.5, SERIES)
    assert_close(actual, jax.jit(function)(1.5, SERIES), np.float32)


def density_loss(scale, rows):
    return jc.log_density(
        jc.condition(jc.Gaussian(0, scale * COV.copy()), [0], rows[:, :1]), rows[:, 1:3]
    ).sum()


def filter_loss(scale, rows):
    def step(state, y):
        state = jc.observe(jc.affine(state, np.eye(3), noise=scale), np.eye(3), y, 0.5)
        return state, jc.log_density(state, y)

    # A carry varies across the shards from its first step, and so does what is computed from it.
    start = jc.Gaussian(rows[0, :3], COV.copy() + 0 * rows[0, 0])
    return lax.scan(step, start, rows[0, :6].reshape(2, 3))[1].sum()


def process_loss(lengthscale, rows, solver=None):
    gp = series_model(lengthscale, solver)
    return scanned(lambda y: jc.log_marginal_likelihood(gp, T, y), rows).sum()


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize(
    "loss",
    [
        density_loss,
        process_loss,
        slow(filter_loss),
        slow(functools.partial(process_loss, solver=solvers.StateSpace())),
    ],
)
def test_a_gradient_sums_over_the_shards(loss, where):
    def summed(parameter, rows):
        return lax.psum(loss(parameter, rows), "rows")

    inside = where == "inside"
    slope = on_shards(jax.grad(summed), P()) if inside else jax.grad(on_shards(summed, P()))
    with jax.enable_x64(True):
        value = jax.jit(lambda at: jax.vmap(loss, (None, 0))(at, SERIES[:, None]).sum())
        expected = float(value(1.5 + 1e-5) - value(1.5 - 1e-5)) / 2e-5
    assert_close(jax.jit(slope)(1.5, SERIES), expected, np.float32)


# Export, effects and debugging


def reloaded(function, *args):
    exported = jax.export.export(jax.jit(function))(*args)
    return jax.export.deserialize(exported.serialize()).call


@pytest.mark.parametrize("form", DENSE_FIRST)
def test_the_algebra_runs_after_export(form):
    def function(rows):
        return jax.tree.leaves(algebra_by_row(form)(2.0, rows))

    rows = jnp.asarray(ROWS)
    assert_close(reloaded(function, rows)(rows), algebra_results(form), np.float32)


@pytest.mark.parametrize("solver", EXACT_FIRST)
def test_processes_run_after_export(solver):
    function, args = functools.partial(regression, prepared(solver)), (1.5, jnp.asarray(SERIES[0]))
    assert_close(reloaded(function, *args)(*args), series_by_hand(1.5, SERIES[0]), tolerance=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_an_exported_function_takes_and_returns_a_gaussian(form):
    g = jax.tree.map(jnp.asarray, jc.Gaussian(ROWS[0], FORMS[form](1.0)))
    result = reloaded(lambda g: jc.condition(g, [0], jnp.ones(1)), g)(g)
    assert_close((result.mean, result.cov), conditional(ROWS[0], COV, [0], 1), np.float32)


def test_exported_functions_pass_a_model_and_a_posterior():
    gp, y = jax.tree.map(jnp.asarray, (series_model(1.5, None), SERIES[0]))
    post = reloaded(lambda gp, y: jc.posterior(gp, T, y), gp, y)(gp, y)
    actual = reloaded(lambda post: moments(jc.predict(post, NEW)), post)(post)
    assert_close(actual, series_by_hand(1.5, SERIES[0])[1:], tolerance=1e-5)


def assert_no_effects(function, *args):
    program = jax.make_jaxpr(function)(*args)
    assert not program.effects
    assert "callback" not in str(program)


@pytest.mark.parametrize("form", DENSE_FIRST)
def test_the_algebra_leaves_no_effect_in_a_program(form):
    assert_no_effects(jax.value_and_grad(lambda x: total(algebra(form, 2.0, x))), ROWS[0])


@pytest.mark.parametrize("solver", SOLVERS)
def test_processes_leave_no_effect_in_a_program(solver):
    assert_no_effects(functools.partial(regression, prepared(solver)), 1.5, SERIES[0])


def test_a_fit_leaves_no_effect_in_a_program():
    assert_no_effects(lambda y: jc.fit(jc.GP(kernels.RBF()), T, y, starts=1), SERIES[0])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_valid_singular_covariance_does_not_trip_debug_nans(transform):
    def function(cov):
        g = jc.Gaussian(0, cov)
        rest = jc.condition(g, [0, 1], jnp.ones(2))
        return moments(rest), jc.log_density(g, jnp.array([1.0, 1, 0])), jc.sample(KEY, g)

    with jax.debug_nans(True):
        rest, score, draw = transform(function)(jnp.array([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]]))
    assert_close(rest, (np.zeros(1), np.ones(1)), np.float32)
    assert_close(score, -0.5 - np.log(2 * np.pi) - np.log(2) / 2, np.float32)
    assert_close(draw[0], draw[1], np.float32)


def test_an_interpolating_posterior_does_not_trip_debug_nans():
    x = np.array([0.0, 1, 1, 2])
    with jax.debug_nans(True):
        post = jc.posterior(jc.GP(kernels.RBF(), 0.0), x, x)
        assert_close(jc.predict(post, x).mean, x, np.float32)


GAIN = np.linalg.solve(COV[:2, :2], COV[:2])


@pytest.mark.parametrize(
    ("function", "matrix"),
    [
        (lambda g, v: jc.condition(g, [0, 1], v).mean, GAIN[:, 2:]),
        (lambda g, v: jc.observe(g, np.eye(3)[:2], v).mean, GAIN),
    ],
    ids=["condition", "observe"],
)
@pytest.mark.parametrize("form", DENSE_FIRST)
def test_a_conditional_mean_can_be_transposed(form, function, matrix):
    g = jc.Gaussian(0, FORMS[form](1.0))
    transposed = jax.linear_transpose(functools.partial(function, g), jnp.ones(2))
    assert_close(transposed(jnp.ones(matrix.shape[1])), [matrix.sum(1)], np.float32)


# Devices


def on_device_data(device):
    t = np.linspace(0, 5, 33, dtype=np.float32)
    rows = np.where(np.eye(3, dtype=bool)[np.arange(33) % 3], np.nan, t[:, None])
    return jax.device_put((t, np.sin(t), np.float32(COV), np.float32(rows)), device)


def eager_calls(gp, g, t, y, rows):
    post = jc.posterior(gp, t, y)
    return (
        jc.log_marginal_likelihood(gp, t, y),
        moments(jc.predict(post, t)),
        jc.cross_validate(post),
        moments(jc.impute(g, rows)),
        jc.entropy(g),
    )


@pytest.mark.parametrize("guard", ["allow", "disallow"])
def test_arrays_stay_on_their_device(guard):
    device = jax.devices("cpu")[1]
    t, y, cov, rows = on_device_data(device)
    models = series_model(1.5, None), jc.Gaussian(np.zeros(3, np.float32), cov)
    models = jax.device_put(jax.tree.map(jnp.asarray, models), device)
    with jax.transfer_guard(guard):
        results = eager_calls(*models, t, y, rows)
    for leaf in jax.tree.leaves(results):
        assert leaf.devices() == {device}
        assert np.isfinite(leaf).all()


def test_rows_spread_over_devices_stay_spread():
    sharding = NamedSharding(four_devices(), P("rows"))
    score = jc.log_density(jc.Gaussian(0, COV), jax.device_put(np.float32(ROWS), sharding))
    assert score.sharding.is_equivalent_to(sharding, 1)
    assert_close(score, log_normal(0, COV, ROWS), np.float32)


# Float64 inside a float32 program


# The condition number is about 2e6: float32 arithmetic keeps two or three digits of the likelihood.
X = rounded(np.linspace(0, 10, 60))
Y = rounded(3 * np.sin(X) + 0.01 * RNG.normal(size=60))
THETA = rounded([2.3, 8, 1e-4])


def smooth_model(theta, mean=0.0):
    return jc.GP(kernels.RBF(theta[0], theta[1]), theta[2], mean)


def likelihood(theta):
    return jc.log_marginal_likelihood(smooth_model(theta), X, Y)


def by_hand(theta, new=NEW, y=Y):
    """Return the log-likelihood, and the mean and the covariance at `new`."""
    x, new, y = X.copy(), new.copy(), y.copy()  # JAX converts each array once, with x64 on or off
    gram, cross, prior = (
        squared_exponential(a, b, theta[0], theta[1]) for a, b in [(x, x), (new, x), (new, new)]
    )
    lower = jnp.linalg.cholesky(gram + theta[2] * jnp.eye(len(X)))
    white = jax.scipy.linalg.solve_triangular(lower, jnp.column_stack([y, cross.T]), lower=True)
    y, cross = white[:, 0], white[:, 1:]
    score = -(y @ y + len(X) * np.log(2 * np.pi)) / 2 - jnp.log(jnp.diag(lower)).sum()
    return score, y @ cross, prior - cross.T @ cross


def while_loop(f):
    def run(theta):
        def step(carry):
            count, value = carry
            return count + 1, value + f(count * theta)

        return lax.while_loop(lambda carry: carry[0] < 3, step, (1, 0 * theta[0]))[1]

    return run


def cond(f):
    return lambda theta: lax.cond(theta[0] > 0, f, jnp.sum, theta)


def over_two(f, stacking):
    return lambda theta: stacking(f, jnp.stack([theta, 2 * theta]))


TRANSFORMS = {
    "jit": jax.jit,
    "grad": jax.grad,
    "jit_of_grad": lambda f: jax.jit(jax.grad(f)),
    "grad_of_jit": lambda f: jax.grad(jax.jit(f)),
    "vmap": lambda f: over_two(f, mapped),
    "scan": lambda f: over_two(f, scanned),
    "cond": cond,
    "while_loop": while_loop,
    "grad_of_checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
    "grad_of_scan": lambda f: jax.jit(jax.grad(lambda x: over_two(f, scanned)(x).sum())),
    "hessian": lambda f: jax.jit(jax.hessian(f)),
    "jacfwd_of_grad": lambda f: jax.jacfwd(jax.grad(f)),
}
MORE_TRANSFORMS = {
    "jacfwd": jax.jacfwd,
    "jacrev_of_grad": lambda f: jax.jit(jax.jacrev(jax.grad(f))),
    "vmap_of_grad": lambda f: over_two(jax.grad(f), mapped),
    "grad_of_vmap": lambda f: jax.grad(lambda x: over_two(f, mapped)(x).sum()),
    "grad_of_cond": lambda f: jax.grad(cond(f)),
    "vmap_of_cond": lambda f: over_two(cond(f), mapped),
    "vmap_of_scan": lambda f: over_two(over_two(f, scanned), mapped),
    "jacfwd_of_while_loop": lambda f: jax.jacfwd(while_loop(f)),
}


@pytest.mark.parametrize("name", [*TRANSFORMS, *map(slow, MORE_TRANSFORMS)])
def test_the_likelihood_is_computed_in_float64_under_a_transform(name):
    transform = (TRANSFORMS | MORE_TRANSFORMS)[name]
    actual = transform(likelihood)(jnp.asarray(THETA))
    expected = in_float64(transform(lambda theta: by_hand(theta)[0]), THETA)
    assert actual.dtype == jnp.result_type(float)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("solver", ["state_space", slow("vecchia"), slow("inducing")])
def test_every_solver_computes_in_float64_under_grad(solver):
    solver = prepared(solver)

    def ours(lengthscale):
        gp = jc.GP(kernels.Matern32(lengthscale), 2.0**-20, solver=solver)
        return jc.log_marginal_likelihood(gp, T, SERIES[0])

    def textbook(lengthscale):
        return log_normal(0, matern32(T, T, lengthscale) + 2.0**-20 * np.eye(8), SERIES[0])

    expected = textbook(30), (textbook(30.01) - textbook(29.99)) / 0.02
    assert_rounded_once(jax.jit(jax.value_and_grad(ours))(30.0), expected, 1e-5)


def test_an_exported_likelihood_is_computed_in_float64():
    theta = jnp.asarray(THETA)
    assert_rounded_once(reloaded(likelihood, theta)(theta), in_float64(by_hand, THETA)[0])


PASSAGES = {
    "jit": jax.jit(lambda post: post),
    "vmap": lambda post: jax.vmap(lambda _: post, out_axes=None)(jnp.ones(2)),
    "scan": lambda post: lax.scan(lambda post, _: (post, None), post, length=2)[0],
    "pickle": lambda post: pickle.loads(pickle.dumps(post)),
    "built_under_jit": lambda _: jax.jit(lambda x: jc.posterior(smooth_model(x), X, Y))(THETA),
}


@pytest.mark.parametrize("passage", PASSAGES)
def test_a_posterior_stays_in_float64_on_the_device(passage):
    post = PASSAGES[passage](jc.posterior(smooth_model(THETA), X, Y))
    for leaf in filter(eqx.is_inexact_array, jax.tree.leaves(post)):
        assert isinstance(leaf, jax.Array)
        assert leaf.dtype == np.float64
    _, mean, cov = in_float64(by_hand, THETA)
    actual = jax.jit(lambda post, new: moments(jc.predict(post, new)))(post, NEW)
    assert_rounded_once(actual, (mean, np.diag(cov)))


@pytest.mark.parametrize("inside", [False, True], ids=["given", "built_inside"])
def test_a_gradient_passes_through_a_scan_that_closes_over_a_posterior(inside):
    given = jc.posterior(smooth_model(THETA), X, Y)

    def rollout(predict, start):
        def step(x, _):
            mean, variance = predict(x)
            return x + mean / 8, jnp.sqrt(variance)

        return total(lax.scan(step, start, length=3))

    def ours(theta, start):
        post = jc.posterior(smooth_model(theta), X, Y) if inside else given
        return rollout(lambda x: moments(jc.predict(post, x)), start)

    def textbook(theta, start):
        return rollout(lambda x: (by_hand(theta, x)[1], by_hand(theta, x)[2][0]), start)

    argnums = (0, 1) if inside else 1
    actual = jax.jit(jax.grad(ours, argnums))(THETA, NEW[:1])
    assert_rounded_once(actual, in_float64(jax.grad(textbook, argnums), THETA, NEW[:1]), 1e-5)


@pytest.mark.parametrize(
    "transform",
    [lambda f: jax.jit(jax.value_and_grad(f)), lambda f: over_two(f, mapped), slow(jax.grad)],
    ids=["jit_of_grad", "vmap", "grad"],
)
def test_a_mean_may_close_over_a_traced_value(transform):
    def ours(slope):
        gp = smooth_model(THETA, lambda x: slope * x[0])
        forecast = jc.predict(jc.posterior(gp, X, Y), NEW)
        return jc.log_marginal_likelihood(gp, X, Y) + forecast.mean.sum()

    def textbook(slope):
        score, mean, _ = by_hand(THETA, y=Y.copy() - slope * X.copy())
        return score + (mean + slope * NEW.copy()).sum()

    assert_rounded_once(transform(ours)(0.5), in_float64(transform(textbook), 0.5), 1e-5)


SLOPE = np.array([0.5])


class Stretched(kernels.Kernel):
    def evaluate(self, x1, x2):
        return jnp.exp(-jnp.sum((SLOPE * (x1 - x2)) ** 2) / 2)


def test_a_numpy_array_may_serve_the_model_and_the_callers_float32_code():
    level = np.array([2.0])
    own = jax.jit(lambda x: x * SLOPE + level)
    assert own(jnp.ones(1)) == 2.5

    class Noise(eqx.Module):
        def __call__(self, x):
            return jnp.sum(SLOPE / (4 + 0 * x))

    gp = jc.GP(Stretched(), Noise(), lambda x: jnp.sum(x * SLOPE + level))
    gram = np.exp(-((T[:, None] - T) ** 2) / 8) + 0.125 * np.eye(len(T))
    expected = log_normal(T / 2 + 2, gram, SERIES[0])
    assert_close(jc.log_marginal_likelihood(gp, T, SERIES[0]), expected)
    assert_rounded_once(
        jax.jit(lambda y: jc.log_marginal_likelihood(gp, T, y))(SERIES[0]), expected
    )
    assert jax.jit(lambda x: x * T[-1:] * SLOPE - level)(jnp.ones(1)) == 0.5


@functools.cache
def branin():
    """Return a default fit to noise-free data, as in a round of Bayesian optimisation."""
    points = rounded(np.random.default_rng(1).uniform([-5, 0], [10, 15], (28, 2)))
    a, b = points.T
    bowl = (b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6) ** 2
    y = rounded(bowl + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10)
    gp = jc.fit(jc.GP(kernels.RBF(np.ones(2))), points[:25], y[:25]).model
    return gp, points, y, jc.posterior(gp, points[:25], y[:25])


def branin_by_hand(rows, new):
    gp, points, y, _ = branin()

    def k(a, b):
        scaled = (a[:, None] - b) / np.asarray(gp.kernel.lengthscale)
        return float(gp.kernel.variance) * jnp.exp(-(scaled**2).sum(-1) / 2)

    gram = k(points[rows], points[rows]) + float(gp.noise) * np.eye(len(rows))
    cross = k(new, points[rows])
    gain = jnp.linalg.solve(gram, cross.T).T
    mean = float(gp.mean) + gain @ (y[rows] - float(gp.mean))
    return mean, float(gp.kernel.variance) - (gain * cross).sum(1)


def test_an_acquisition_function_has_its_gradient_on_noise_free_data():
    _, points, _, post = branin()

    def slope(predict):
        return jax.grad(lambda x: (lambda m, v: jnp.sum(m - 2 * jnp.sqrt(v)))(*predict(x)))

    actual = jax.jit(slope(lambda x: moments(jc.predict(post, x))))(points[25:])
    expected = in_float64(slope(functools.partial(branin_by_hand, np.arange(25))), points[25:])
    assert_rounded_once(actual, expected, 1e-4)


def test_candidate_updates_are_mapped_on_noise_free_data():
    _, points, y, post = branin()

    def fantasy(x, y):
        return moments(jc.predict(jc.update(post, x[None], y[None]), points[27:]))

    actual = jax.jit(jax.vmap(fantasy))(points[25:27], y[25:27])
    with jax.enable_x64(True):
        expected = stack([branin_by_hand(np.r_[:25, row], points[27:]) for row in (25, 26)])
    assert_rounded_once(actual, expected, 1e-3)


def test_jitted_paths_have_their_eager_values_on_noise_free_data():
    _, points, y, post = branin()
    paths = jc.sample_paths(KEY, post, 3, features=64)
    eager = paths(points)
    assert_close(eager[:, :25], np.broadcast_to(y[:25], (3, 25)), tolerance=2e-2)
    assert_rounded_once(jax.jit(lambda x: paths(x))(points), eager)
    assert_rounded_once(jax.jit(lambda paths, x: paths(x))(paths, points), eager)


def test_jit_takes_paths_as_its_function():
    paths = jc.sample_paths(KEY, jc.posterior(smooth_model(THETA), X, Y), 3, features=64)
    assert_rounded_once(jax.jit(paths)(NEW), paths(NEW))


def test_mapped_fits_reach_the_eager_optimum_at_low_noise():
    def fit(y):
        result = jc.fit(jc.GP(kernels.RBF()), X, y, starts=1)
        return result.log_likelihood, result.model.noise, result.converged

    targets = np.stack([Y, Y[::-1] / 2])
    score, noise, converged = jax.vmap(fit)(targets)
    eager_score, eager_noise, _ = stack([fit(y) for y in targets])
    assert converged.all()
    np.testing.assert_allclose(score, eager_score, atol=1e-2)
    np.testing.assert_allclose(noise, eager_noise, rtol=0.05)
    np.testing.assert_allclose(noise, [1e-4, 0.25e-4], rtol=0.5)


@pytest.mark.parametrize("count", [slow(599), 600])
def test_a_traced_zero_noise_interpolates_a_repeated_input_at_any_size(count):
    t = np.r_[np.arange(count - 1.0), 2]
    y = rounded(np.sin(t / 3))

    def predict(noise, t, y):
        return jc.predict(jc.posterior(jc.GP(kernels.Matern32(2.0), noise), t, y), NEW).mean

    expected = matern32(NEW, t[:-1], 2) @ np.linalg.solve(matern32(t[:-1], t[:-1], 2), y[:-1])
    assert_rounded_once(jax.jit(predict)(0.0, t, y), expected, 1e-5)


# Extension


class Deep(kernels.Kernel):
    network: eqx.nn.MLP
    variance: float = kernels.positive(1.0, units="variance")

    def evaluate(self, x1, x2):
        return self.variance * jnp.exp(-jnp.sum((self.network(x1) - self.network(x2)) ** 2) / 2)


def deep_kernel():
    return Deep(eqx.nn.MLP(1, 2, 3, 1, activation=jnp.tanh, key=KEY))


def deep_by_hand(kernel):
    features = jax.vmap(kernel.network)(np.r_[T, NEW][:, None])
    full = kernel.variance * jnp.exp(-((features[:, None] - features) ** 2).sum(-1) / 2)
    return gp_posterior(full[:8, :8] + 0.125 * np.eye(8), full[8:, :8], full[8:, 8:], SERIES[0])


def test_a_kernel_may_hold_a_neural_network():
    def ours(kernel):
        return jc.log_marginal_likelihood(jc.GP(kernel, 0.125), T, SERIES[0])

    kernel = deep_kernel()
    forecast = jc.predict(jc.posterior(jc.GP(kernel, 0.125), T, SERIES[0]), NEW)
    expected = eqx.filter_jit(deep_by_hand)(kernel)
    assert_close((ours(kernel), forecast.mean, forecast.cov), expected, tolerance=1e-3)
    slopes = (eqx.filter_jit(eqx.filter_grad(f)) for f in (ours, lambda k: deep_by_hand(k)[0]))
    flat = [np.concatenate([np.ravel(x) for x in jax.tree.leaves(f(kernel))]) for f in slopes]
    assert_close(*flat, tolerance=1e-3)


def test_a_network_in_a_kernel_keeps_its_structure_and_survives_jit_and_pickle():
    linear, dropout = eqx.nn.Linear(1, 2, key=KEY), eqx.nn.Dropout(0.5, inference=True)
    kernel = Deep(eqx.nn.Sequential([linear, eqx.nn.Lambda(abs), dropout]))
    assert kernel.network[0].weight is linear.weight
    score, gp = jax.jit(jc.log_marginal_likelihood), jc.GP(kernel, 0.125)
    assert_close(score(gp, T, SERIES[0]), deep_by_hand(kernel)[0], tolerance=1e-3)
    for stored in pickle.loads(pickle.dumps(gp)), copy.deepcopy(gp):
        assert score(stored, T, SERIES[0]) == score(gp, T, SERIES[0])


def test_a_solver_that_overrides_solve_is_not_bypassed():
    class Noisier(solvers.Exact):
        def solve(self, kernel, data, columns):
            matrix = data.covariance(kernel) + jnp.diag(data.present * 0.125)
            return jnp.linalg.solve(matrix, columns), jnp.linalg.slogdet(matrix)[1]

    actual = jc.log_marginal_likelihood(jc.GP(kernels.Matern32(1.5), 0, 0, Noisier()), T, SERIES[0])
    assert_close(actual, series_by_hand(1.5, SERIES[0])[0])


@pytest.mark.slow
def test_a_fit_trains_the_network_in_a_kernel():
    gp = jc.GP(deep_kernel() + kernels.Constant(), 0.125)
    fit = jc.fit(gp, T, SERIES[0], starts=1, steps=20)
    assert fit.log_likelihood > jc.log_marginal_likelihood(gp, T, SERIES[0])
    before, after = (m.kernel.parts[0].network.layers[0].weight for m in (gp, fit.model))
    assert not np.allclose(before, after)


# Explaining a NaN


INDEFINITE = rounded([[1, 2, 0], [2, 1, 0], [0, 0, 1]])


def score(cov):
    return jc.log_density(jc.Gaussian(0, cov), jnp.ones(3))


def in_while_loop(cov):
    def step(carry):
        return carry[0] + 1, carry[1] + score(cov * (1 + carry[0]))

    return lax.while_loop(lambda carry: carry[0] < 2, step, (0, 0.0))[1]


def in_shard_map(cov):
    function = on_shards(lambda cov, scales: score(cov * scales[0])[None], P("rows"))
    return jax.jit(function)(cov, jnp.arange(1.0, 5))


PROGRAMS = {
    "eager": score,
    "jit": jax.jit(score),
    "vmap": lambda cov: jax.vmap(score)(jnp.stack([COV, cov])),
    "grad": jax.jit(jax.grad(score)),
    "scan": lambda cov: scanned(score, jnp.stack([COV, cov, COV])),
    "while_loop": in_while_loop,
    "shard_map": in_shard_map,
}


def eager_message(function, *args):
    with pytest.raises(ValueError) as caught:
        function(*args)
    return str(caught.value)


@pytest.mark.parametrize("name", PROGRAMS)
def test_explain_returns_the_value_or_raises_the_eager_error(name):
    program, good, bad = PROGRAMS[name], jnp.asarray(COV), jnp.asarray(INDEFINITE)
    assert_close(jc.explain(program)(good), program(good), np.float32)
    with pytest.raises(ValueError, match="not positive semidefinite"):
        jc.explain(program)(bad)
    if name != "eager":
        assert np.isnan(program(bad)).any()
    assert_no_effects(program, good)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (score, INDEFINITE),
        (score, np.triu(COV)),
        (lambda x: jc.condition(jc.Gaussian(0, COV), [0], x).mean, [np.nan]),
        (lambda x: jc.condition(jc.Gaussian(0, np.ones((3, 3))), [0, 1], x).mean, [1.0, 2.0]),
        (lambda x: jc.log_marginal_likelihood(series_model(x, None), T, SERIES[0]), -1.0),
        (lambda y: jc.posterior(jc.GP(kernels.RBF(), 0.0), np.zeros(2), y), [1.0, 2.0]),
    ],
    ids=["indefinite", "asymmetric", "nan", "contradiction", "lengthscale", "repeated_input"],
)
def test_explain_gives_the_same_words_as_an_eager_call(function, bad):
    bad = jnp.asarray(bad)
    assert eager_message(jc.explain(jax.jit(function)), bad) == eager_message(function, bad)


@pytest.mark.parametrize(
    "program",
    [jax.jit(score), jax.vmap(score), jax.jit(jax.vmap(score))],
    ids=["batch", "vmap", "jit_of_vmap"],
)
def test_only_the_bad_member_is_nan_and_explain_names_it(program):
    covs = jnp.stack([COV, COV, INDEFINITE, COV])
    assert np.isnan(program(covs)).tolist() == [False, False, True, False]
    with pytest.raises(ValueError, match=r"member \[2\]"):
        jc.explain(program)(covs)


def test_explain_finds_the_bad_member_of_a_mapped_process_gradient():
    program = jax.jit(jax.vmap(jax.value_and_grad(process_loss), (0, None)))
    lengthscales = jnp.array([1.0, -1.0, 2.0])
    assert np.isnan(program(lengthscales, SERIES)[0]).tolist() == [False, True, False]
    with pytest.raises(ValueError, match=r"(?s)lengthscale.*member \[1\]"):
        jc.explain(program)(lengthscales, SERIES)


def test_explain_ignores_a_branch_that_is_not_taken():
    def program(take, cov):
        return lax.cond(take, score, jnp.sum, cov)

    assert jc.explain(jax.jit(program))(False, INDEFINITE) == INDEFINITE.sum()


def test_explain_passes_on_any_arguments_and_keeps_host_precision():
    explained = jc.explain(lambda label, *, cov: (label, jc.entropy(jc.Gaussian(0, cov))))
    label, entropy = explained("text", cov=COV)
    assert label == "text"
    assert_close(entropy, np.linalg.slogdet(2 * np.pi * np.e * COV)[1] / 2)
