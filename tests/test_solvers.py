"""One suite for every solver: in its exact limit, each equals the dense textbook formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcond as jc
from jaxcond import kernels, solvers
from tests.reference import assert_close, documented, gp_posterior, slow

SIZE = 45
SOLVERS = {
    "exact": solvers.Exact(),
    "state_space": solvers.StateSpace(),
    "vecchia": solvers.Vecchia(SIZE),
    "inducing": solvers.Inducing(SIZE),
}


@pytest.fixture
def solver(request):
    return SOLVERS.get(request.param) or documented(request.param)()


def with_solvers(*names):
    return pytest.mark.parametrize("solver", names, indirect=True)


@pytest.fixture
def series(rng):
    """Unsorted times with repeats, gaps in the targets, and uneven noise."""
    X = rng.uniform(0, 10, SIZE)
    X[7] = X[20]
    y = np.sin(X) + 0.3 * X + 0.2 * rng.normal(size=SIZE)
    y[[3, 30]] = np.nan
    return X, y, rng.uniform(0.03, 0.1, SIZE), np.array([-1, X[0], 4.2, 4.3, 11])


def dense(kernel, noise, degree, X, y, X_new):
    seen = ~np.isnan(y)
    X, X_new = X[seen, None], X_new[:, None]
    bases = [] if degree is None else [x ** np.arange(degree + 1) for x in (X, X_new)]
    gram = kernel.matrix(X, X) + jnp.diag(noise[seen])
    return gp_posterior(gram, kernel.matrix(X_new, X), kernel.matrix(X_new, X_new), y[seen], *bases)


@pytest.mark.parametrize("degree", [slow(None), 1])
@with_solvers(*SOLVERS, "LU")
def test_value_gradient_and_prediction(solver, degree, series):
    X, y, noise, X_new = series
    kernel, mean = kernels.Matern32(1.3, 0.8), 0.0 if degree is None else jc.Trend(degree)
    gp = jc.prepare(jc.GP(kernel, noise, mean, solver), X, y)
    score, *expected = dense(kernel, noise, degree, X, y, X_new)
    result = jc.predict(jc.posterior(gp, X, y), X_new)
    assert_close((result.mean, result.cov), expected)
    assert_close(result.variance, np.diag(expected[1]))

    def ours(kernel, noise):
        return jc.log_marginal_likelihood(jc.GP(kernel, noise, mean, gp.solver), X, y)

    slopes = jax.jit(jax.grad(lambda *args: dense(*args, degree, X, y, X_new)[0], (0, 1)))
    assert_close(
        jax.jit(jax.value_and_grad(ours, (0, 1)))(kernel, noise), (score, slopes(kernel, noise))
    )


@with_solvers("exact", *map(slow, ["state_space", "vecchia", "inducing", "LU"]))
@pytest.mark.costly
def test_second_derivatives_and_vmap(solver, series):
    X, y, _, X_new = series
    prepared = jc.prepare(jc.GP(kernels.Matern52(), solver=solver), X, y).solver

    def ours(p):
        gp = jc.GP(kernels.Matern52(p[0], p[1]), p[2], solver=prepared)
        result = jc.predict(jc.posterior(gp, X, y), X_new + p[3])
        return jc.log_marginal_likelihood(gp, X, y) + result.mean @ result.variance

    def theirs(p):
        score, mean, cov = dense(
            kernels.Matern52(p[0], p[1]), jnp.full(SIZE, p[2]), None, X, y, X_new + p[3]
        )
        return score + mean @ jnp.diag(cov)

    points = np.array([[0.6, 0.8, 0.1, 0], [0.3, 2, 0.05, 0.1]])
    results = (jax.jit(jax.vmap(jax.hessian(f)))(points) for f in (ours, theirs))
    assert_close(*results, tolerance=1e-7)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Matern12(2.0) + kernels.Brownian(0.3, origin=-2) + 0.5,
        kernels.Matern52(3.0, 2.0) * kernels.DampedCosine(4.0, period=1.7),
        kernels.Brownian(0.3, origin=-2) * kernels.Matern32(2.0),
        slow(kernels.Brownian(0.3, origin=-2) * kernels.Brownian(origin=-3)),
        slow(kernels.Matern32(0.5) * (kernels.Matern12(3.0) + kernels.Matern52(2.0))),
    ],
)
@pytest.mark.costly
def test_state_space_kernels(kernel, series):
    X, y, noise, X_new = series
    gp = jc.GP(kernel, noise, solver=solvers.StateSpace())
    result = jc.predict(jc.posterior(gp, X, y), X_new)
    score, mean, cov = dense(kernel, noise, None, X, y, X_new)
    actual = jc.log_marginal_likelihood(gp, X, y), result.mean, result.variance
    assert_close(actual, (score, mean, np.diag(cov)))


@with_solvers("exact", "state_space", "LU")
@pytest.mark.costly
def test_cross_validation_equals_refitting(solver, series):
    X, y, noise, _ = series
    kernel = kernels.Matern32(1.3, 0.8)
    result = jc.cross_validate(jc.posterior(jc.GP(kernel, noise, jc.Trend(1), solver), X, y))
    assert result.mean.shape == (SIZE,)
    for row in 0, 3, 7:
        others = np.where(np.arange(SIZE) == row, np.nan, y)
        _, mean, cov = dense(kernel, noise, 1, X, others, X[row : row + 1])
        assert_close((result.mean[row], result.variance[row]), (mean[0], cov[0, 0] + noise[row]))


@with_solvers("exact", "state_space", slow("vecchia"), "LU")
@pytest.mark.costly
def test_update_equals_conditioning_at_once(solver, series):
    X, y, noise, X_new = series
    kernel = kernels.Matern32(1.3, 0.8)
    post = jc.posterior(jc.GP(kernel, noise[:35], jc.Trend(1), solver), X[:35], y[:35])
    for part in slice(35, 40), slice(40, None):
        post = jc.update(post, X[part], y[part], noise=noise[part])
    result = jc.predict(post, X_new)
    assert_close((result.mean, result.cov), dense(kernel, noise, 1, X, y, X_new)[1:])


@with_solvers("exact", slow("state_space"), "LU")
@pytest.mark.costly
def test_paths_have_the_posterior_moments(solver, series):
    X, y, noise, X_new = series
    kernel = kernels.Matern52(1.3, 0.8) + kernels.Matern12(5.0, 0.1)
    post = jc.posterior(jc.GP(kernel, noise, jc.Trend(1), solver), X, y)
    paths = jc.sample_paths(jax.random.key(0), post, 4000)
    draws, (_, mean, cov) = paths(X_new), dense(kernel, noise, 1, X, y, X_new)
    assert draws.shape == (4000, 5)
    assert_close(draws.mean(0), mean, tolerance=0.02)
    np.testing.assert_allclose(draws.var(0), np.diag(cov), rtol=0.12)
    slope = jax.grad(lambda x: paths(x)[0, 0])(2.0)
    assert_close(slope, (paths(2 + 1e-8) - paths(2 - 1e-8))[0, 0] / 2e-8, tolerance=1e-3)


@pytest.mark.costly
def test_a_kernel_of_the_user_s_own_gets_the_fast_solver_and_paths(series):
    X, y, noise, X_new = series
    kernel = documented("Laplace")(2.0, 0.7) * kernels.Matern32(3.0) + 0.5
    test_state_space_kernels(kernel, series)
    post = jc.posterior(jc.GP(kernel, noise, solver=solvers.StateSpace()), X, y)
    draws = jc.sample_paths(jax.random.key(0), post, 4000)(X_new)
    _, mean, cov = dense(kernel, noise, None, X, y, X_new)
    assert_close(draws.mean(0), mean, tolerance=0.02)
    np.testing.assert_allclose(draws.var(0), np.diag(cov), rtol=0.12)


@pytest.mark.costly
def test_subclasses_and_solvers_of_the_user_s_own_are_fitted(series):
    class Mine(solvers.Exact):
        pass

    class Tuned(documented("LU")):
        setting: float = 0.5

        def solve(self, kernel, data, columns):
            solved, log_determinant = super().solve(kernel, data, columns)
            return solved, log_determinant + (self.setting - 0.5)

    mine, tuned = (jc.fit(jc.GP(kernels.RBF(), solver=s), *series[:2]) for s in (Mine(), Tuned()))
    assert_close(tuned.log_likelihood, mine.log_likelihood, tolerance=1e-6)
    assert type(mine.model.solver) is Mine
    assert tuned.model.solver.setting == 0.5


@pytest.mark.parametrize("size", [599, 600])
@pytest.mark.costly
def test_a_traced_noise_of_zero_interpolates_repeated_inputs(size):
    X, X_new = np.linspace(0, 60, size), np.array([0.33, 30.01, 61])
    X[[100, 101]], X[300] = X[99], X[299] + 1e-12
    kernel, y = kernels.Matern32(), np.sin(X)

    @jax.jit
    def moments(noise, y):
        result = jc.predict(jc.posterior(jc.GP(kernel, noise), X, y), X_new)
        return result.mean, result.variance

    distinct = np.where(np.diff(X, prepend=-1) > 1e-9, y, np.nan)
    _, mean, cov = dense(kernel, np.zeros(size), None, X, distinct, X_new)
    assert_close(moments(0.0, y), (mean, np.diag(cov)), tolerance=1e-6)
    for row in 101, 300:
        assert np.isnan(moments(0.0, y + 0.1 * (np.arange(size) == row))).all()


@pytest.mark.costly
def test_state_space_names_what_noise_free_data_cannot_do(dtype):
    X, gp = np.array([0, 1, 1, 2], dtype), jc.GP(kernels.Matern12(), 0, solver=solvers.StateSpace())
    post = jc.posterior(gp, X, X)
    assert_close(jc.predict(post, X).mean, X, dtype)
    with pytest.raises(ValueError, match="determine it exactly"):
        jc.cross_validate(post)
    with pytest.raises(ValueError, match="different targets"):
        jc.posterior(gp, X, np.arange(4, dtype=dtype))


@pytest.mark.costly
def test_state_space_adds_no_noise_to_data_that_it_resolves(rng, dtype):
    X, y = np.cumsum(rng.uniform(0.2, 1, 600)).astype(dtype), rng.normal(size=600).astype(dtype)
    gp = jc.GP(kernels.Matern32(), 0)
    assert_close(jc.predict(jc.posterior(gp, X, y), X).mean, y, dtype)
    X[50], y[50] = np.nextafter(X[49], np.inf), y[49]
    assert_close(jc.predict(jc.posterior(gp, X, y), X).mean, y, tolerance=0.01)


def test_the_default_solver_is_exact_on_a_long_series(rng):
    """A Matérn-1/2 process with no noise is a Markov chain with a closed-form likelihood."""
    X, y = np.cumsum(rng.uniform(0.1, 1, 100_000)), rng.normal(size=100_000)
    rho = np.exp(-np.diff(X, prepend=-np.inf))
    surprise, variance = y - rho * np.roll(y, 1), 1 - rho**2
    expected = -np.sum(surprise**2 / variance + np.log(2 * np.pi * variance)) / 2
    assert_close(jc.log_marginal_likelihood(jc.GP(kernels.Matern12(), 0), X, y), expected)


@pytest.mark.costly
def test_approximations_are_close_and_inducing_is_a_bound(rng):
    X, X_new = rng.uniform(0, 10, (900, 2)) * [1, 1000], rng.uniform(0, 10, (5000, 2)) * [1, 1000]
    kernel = kernels.Matern52([2, 2000])
    y = np.linalg.cholesky(kernel(X) + 0.01 * np.eye(900)) @ rng.normal(size=900)
    models = [
        jc.GP(kernel, 0.01, solver=s) for s in (None, solvers.Vecchia(), solvers.Inducing(400))
    ]
    exact, vecchia, bound = (jc.log_marginal_likelihood(gp, X, y) for gp in models)
    assert abs(vecchia - exact) < 5
    assert exact - 20 < bound < exact
    posteriors = [jc.posterior(gp, X, y) for gp in models]
    truth, *others = (jc.predict(post, X_new) for post in posteriors)
    for other in others:
        assert np.mean((other.mean - truth.mean) ** 2 / truth.variance) < 0.05
    searched = jax.jit(lambda x: jc.predict(posteriors[1], x).mean)(X_new[:20])
    assert_close(searched, others[0].mean[:20])


def test_errors_name_a_solver_that_can(series):
    X, y, _, _ = series
    with pytest.raises(ValueError, match="`Exact`, `Vecchia` and `Inducing`"):
        jc.posterior(jc.GP(kernels.RBF(), solver=solvers.StateSpace()), X, y)
    with pytest.raises(ValueError, match=r"Vecchia.*Inducing.*StateSpace"):
        jc.posterior(jc.GP(kernels.RBF()), np.arange(30_000), np.zeros(30_000))
    for solver in solvers.Vecchia(5), solvers.Inducing(5):
        gp = jc.GP(kernels.RBF(), solver=solver)
        with pytest.raises(ValueError, match="prepare"):
            jax.jit(jc.log_marginal_likelihood)(gp, X, y)
    with pytest.raises(ValueError, match="`Exact` or the `StateSpace`"):
        jc.cross_validate(jc.posterior(gp, X, y))


def test_neighbours_of_other_inputs_are_not_used(series):
    X, y, _, _ = series
    fresh = jc.GP(kernels.Matern12(), 0.1, solver=solvers.Vecchia(3))
    stale = jc.prepare(fresh, np.sort(X))
    assert jc.log_marginal_likelihood(stale, X, y) == jc.log_marginal_likelihood(fresh, X, y)
    assert np.isnan(jax.jit(jc.log_marginal_likelihood)(stale, X, y))


@pytest.mark.costly
def test_an_update_spreads_inducing_points_over_the_new_data_too(series):
    X, y = np.sort(series[0]), np.sin(np.sort(series[0]))
    gp = jc.GP(kernels.Matern32(), 0.01, solver=solvers.Inducing(SIZE))
    result = jc.predict(jc.update(jc.posterior(gp, X[:10], y[:10]), X[10:], y[10:]), series[3])
    assert_close(result.mean, dense(gp.kernel, np.full(SIZE, 0.01), None, X, y, series[3])[1])


@pytest.mark.costly
def test_the_default_solver_takes_a_long_series_with_next_to_no_noise():
    X = np.linspace(0, 100, 700)
    post = jc.posterior(jc.GP(kernels.Matern52(500.0), 1e-14), X, X / 100)
    assert_close(jc.predict(post, [33.3]).mean, np.array([0.333]), tolerance=1e-5)


def test_each_output_has_its_own_trend():
    x, output = np.tile(np.linspace(0, 1, 10), 2), np.repeat([0, 1], 10)
    gp = jc.GP(kernels.RBF(0.1, dims=0) * kernels.Coregional(2), 0.01, jc.Trend(1))
    post = jc.posterior(gp, np.column_stack([x, output]), np.where(output, 1000 - x, 3 * x))
    assert_close(jc.predict(post, [[10, 0], [10, 1]]).mean, np.array([30, 990]))


def test_reverse_mode_twice(series):
    X, y, noise, X_new = series

    def ours(length):
        return jc.log_marginal_likelihood(jc.GP(kernels.RBF(length), noise), X, y)

    def theirs(length):
        return dense(kernels.RBF(length), noise, None, X, y, X_new)[0]

    assert_close(*(jax.jit(jax.grad(jax.grad(f)))(1.0) for f in (ours, theirs)))
