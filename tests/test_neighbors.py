"""Vecchia's neighbours and the default inducing points follow the kernel, not only distance."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import cho_factor, cho_solve

import jaxcond as jc
from jaxcond import kernels, solvers
from jaxcond.gp.solvers.neighbors import scaled_points
from jaxcond.gp.solvers.survey import distance_misleads
from jaxcond.kernels import RBF, Matern32, Matern52, Periodic
from tests.reference import assert_close, slow

pytestmark = pytest.mark.usefixtures("x64_off")

SIZE, NEW = 2000, 200
UNIX, DAY = 1.7e9, 86_400.0


class Warped(kernels.Kernel):
    """It declares no units, folds one column, and barely reads the other."""

    def evaluate(self, x1, x2):
        a, b = (jnp.stack([3 * jnp.sin(2 * x[0]), x[1] / 20]) for x in (x1, x2))
        return Matern32().pair(a, b)


class Globe(kernels.Kernel):
    """A kernel of the chord between longitudes and latitudes, in radians."""

    def evaluate(self, x1, x2):
        def place(lon, lat):
            return jnp.stack(
                [jnp.cos(lon) * jnp.cos(lat), jnp.sin(lon) * jnp.cos(lat), jnp.sin(lat)]
            )

        return Matern32(0.5).pair(place(*x1), place(*x2))


def box(low, high, new_low, new_high, columns=1):
    return lambda rng: (
        rng.uniform(low, high, (SIZE, columns)),
        rng.uniform(new_low, new_high, (NEW, columns)),
    )


def rare_output(rng):
    X, X_new = box(0, 10, 0, 10)(rng)
    return np.column_stack([X, np.arange(SIZE) < 20]), np.column_stack([X_new, np.ones(NEW)])


def stations(rng, jitter=0.0):
    X, X_new = box(0, 10, 0, 10, 2)(rng)
    return X[:20].repeat(100, 0) + jitter * rng.normal(size=X.shape), X_new


CASES = {
    "periodic": (Periodic(0.5, period=DAY), box(*UNIX + DAY * np.array([0, 200, 0, 220]))),
    "replicates": (Matern52(3.0), stations),
    "near_replicates": (Matern52(3.0), functools.partial(stations, jitter=0.02)),
    "rare_output": (Matern52(dims=0) * kernels.Coregional(2), rare_output),
    "rare_similar_output": (
        Matern52(dims=0) * kernels.Coregional(2, mixing=[[4.0], [4.0]]),
        rare_output,
    ),
    "quasi_periodic": (Periodic() * RBF(20.0), box(0, 100, 90, 110)),
    "forecast": (RBF(10.0) + Periodic(), box(0, 50, 50, 55)),
    "two_scales": (Matern32(0.1, 0.1) + RBF(5.0), box(0, 10, -1, 12, 2)),
    "damped_cosine": (kernels.DampedCosine(20.0), box(0, 50, 48, 55)),
    "steep_trend": (kernels.Linear(1e4) + Matern32(), box(0, 10, -3, 13, 2)),
    "warped": (Warped(), box(0, 10, 0, 10, 2)),
    "globe": (Globe(), box([-np.pi, -1.57], [np.pi, 1.57], [3.1, -1.57], [np.pi, 1.57], 2)),
    "idle_column": (Matern32(dims=0), box(0, 100, 0, 100, 2)),
}
QUICK = {"periodic", "replicates"}
NOISE = 0.04


@functools.cache
def problem(name):
    """Return a kernel, data drawn from it, new points, and the exact moments there."""
    (kernel, inputs), rng = CASES[name], np.random.default_rng(0)
    X, X_new = inputs(rng)
    joint = kernel(np.vstack([X, X_new]))
    factor = cho_factor(joint[:SIZE, :SIZE] + NOISE * np.eye(SIZE), lower=True)
    y, gain = np.tril(factor[0]) @ rng.normal(size=SIZE), cho_solve(factor, joint[:SIZE, SIZE:])
    variance = np.diag(joint)[SIZE:] - np.sum(gain * joint[:SIZE, SIZE:], 0)
    return kernel, X, y, X_new, y @ gain, variance


def assert_nearly_exact(result, mean, variance):
    """Given the data, a prediction's squared error is its offset squared plus the variance."""
    error = np.mean((result.mean - mean) ** 2 + variance)
    assert error < 1.5**2 * variance.mean()
    assert error == pytest.approx(result.variance.mean(), rel=0.35)


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in CASES])
@pytest.mark.costly
def test_vecchia_predicts_nearly_as_well_as_exact(name):
    kernel, X, y, X_new, *exact = problem(name)
    post = jc.posterior(jc.GP(kernel, NOISE, solver=solvers.Vecchia()), X, y)
    assert_nearly_exact(jc.predict(post, X_new), *exact)


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in CASES])
def test_the_likelihood_is_near_the_exact_one(name):
    """The divergence is the excess of the log conditional deviations over the exact ones."""
    kernel, X, *_ = problem(name)
    sets = np.asarray(jc.prepare(jc.GP(kernel, solver=solvers.Vecchia()), X).solver.sets)
    matrix = kernel(X) + NOISE * np.eye(SIZE)
    blocks = (matrix[np.ix_(rows[rows >= 0], rows[rows >= 0])] for rows in sets)
    total = sum(np.log(np.linalg.cholesky(block)[-1, -1]) for block in blocks)
    assert -1e-6 < total - np.linalg.slogdet(matrix)[1] / 2 < 0.04 * SIZE


def test_the_neighbours_define_a_joint_density():
    """Every present row gets distinct neighbours, and no row depends on itself through them."""
    kernel, X, y, *_ = problem("replicates")
    y = np.where(np.arange(SIZE) % 7, y, np.nan)
    sets = np.asarray(jc.prepare(jc.GP(kernel, solver=solvers.Vecchia()), X, y).solver.sets)
    assert all(len(set(rows[rows >= 0])) == np.sum(rows >= 0) for rows in sets)
    assert np.sum((sets[~np.isnan(y)] < 0).any(1)) == 30
    done = np.append(np.zeros(SIZE, bool), True)  # −1 reads the last flag
    while (ready := done[sets[:, :-1]].all(1) & (sets[:, -1] >= 0) & ~done[:-1]).any():
        done[:-1] |= ready
    np.testing.assert_array_equal(done[:-1], ~np.isnan(y))


def test_traced_predictions_equal_eager_ones():
    kernel, X, y, X_new, *_ = problem("periodic")
    post = jc.posterior(jc.GP(kernel, NOISE, solver=solvers.Vecchia()), X, y)
    traced = jax.jit(lambda post: jc.predict(post, X_new[:9]).mean)(post)
    assert_close(np.float64(traced), jc.predict(post, X_new).mean[:9], tolerance=1e-6)


@pytest.mark.slow
def test_few_rows_are_all_used(rng):
    X, y = rng.uniform(0, 30, 25), np.where(np.arange(25) % 9, rng.normal(size=25), np.nan)
    models = (jc.GP(Periodic(), 0.1, solver=solver) for solver in (solvers.Vecchia(5), None))
    assert_close(*(jc.predict(jc.posterior(gp, X, y), [3.3, 40]).mean for gp in models))


@pytest.mark.slow
def test_the_search_works_under_grad_and_vmap(rng):
    X, y = rng.uniform(0, 30, 100), np.where(np.arange(100) % 9, rng.normal(size=100), np.nan)
    solver = jc.prepare(jc.GP(Periodic(), 0.1, solver=solvers.Vecchia(5)), X, y).solver
    assert solver.by_kernel

    def moments(p):
        result = jc.predict(jc.posterior(jc.GP(Periodic(p[0]), 0.1, solver=solver), X, y), p[1:])
        return result.mean.sum() + result.cov.sum()

    points, steps = np.array([[1, 3.25, 40.5], [0.75, 0.125, 12]]), 1e-7 * np.eye(3)
    slopes = np.array([[(moments(p + h) - moments(p - h)) / 2e-7 for h in steps] for p in points])
    assert_close(np.float64(jax.jit(jax.vmap(jax.grad(moments)))(points)), slopes, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["periodic", "replicates", "rare_output"])
def test_a_fit_finds_the_model_that_exact_finds(name):
    kernel, X, y, *_ = problem(name)
    exact, vecchia = (
        jc.fit(jc.GP(kernel, NOISE, solver=solver), X, y, starts=1)
        for solver in (solvers.Exact(), solvers.Vecchia())
    )
    score = jc.log_marginal_likelihood(vecchia.model.replace(solver=None), X, y)
    assert score > exact.log_likelihood - 3


@pytest.mark.parametrize("name", ["rare_output", slow("rare_similar_output")])
def test_inducing_points_predict_nearly_as_well_as_exact(name):
    kernel, X, y, X_new, *exact = problem(name)
    post = jc.posterior(jc.GP(kernel, NOISE, solver=solvers.Inducing(200)), X, y)
    assert_nearly_exact(jc.predict(post, X_new), *exact)


@pytest.mark.parametrize(
    "kernel", [RBF([1.0, 30.0]), kernels.Matern12(0.01), Matern32(9.0, dims=1)]
)
def test_a_radial_kernel_on_spread_points_keeps_the_quick_search(kernel, rng):
    grid = np.indices((100, 100), float).reshape(2, -1).T
    for X in rng.normal(size=(20_000, 2)) + UNIX, rng.uniform(0, 100, (300, 2)):
        assert not distance_misleads(kernel, X, scaled_points(kernel, X))
    assert not distance_misleads(Matern32(5.0), grid, grid / 5)


def test_a_few_rows_of_another_output_are_noticed(rng):
    kernel = CASES["rare_output"][0]
    X = np.column_stack([rng.uniform(0, 10, 50_000), np.arange(50_000) < 2])
    assert distance_misleads(kernel, X, scaled_points(kernel, X))
