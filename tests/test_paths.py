"""Sample paths have the posterior's spread, also where the data leave very little of the prior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcond as jc
from jaxcond import kernels
from jaxcond.gp.waves import draw_prior
from jaxcond.kernels import RBF, Matern12, Matern32, Matern52
from tests.reference import assert_close, slow

pytestmark = pytest.mark.usefixtures("x64_off")


class Laplace(kernels.Kernel):
    """A user's kernel, whose spectrum gives only plain draws."""

    length: float = kernels.positive(1.0, "input")

    def evaluate(self, x1, x2):
        return jnp.exp(-jnp.sum(abs(x1 - x2)) / self.length)

    def spectrum(self, key, shape, columns):
        return [(1.0, jax.random.cauchy(key, (*shape, columns)) / self.length)]


@pytest.mark.parametrize(
    ("kernel", "size", "columns", "noise"),
    [
        (Matern52(), 40, 2, 1e-6),
        slow(Matern52(5.0), 40, 2, 1e-10),
        slow(RBF(0.5), 40, 2, 1e-10),
        slow(RBF(2.0), 300, 5, 1e-8),
        slow(Matern32(), 300, 1, 1e-9),
        slow(Matern12(10.0), 300, 1, 1e-9),
        slow(kernels.DampedCosine(period=0.3), 300, 1, 1e-6),
        slow(kernels.RationalQuadratic(0.7), 40, 2, 1e-8),
        slow(RBF(dims=0) * Matern52(dims=1) + Matern32(3.0, 0.01), 40, 2, 1e-8),
        slow(Laplace(), 300, 1, 1e-6),
    ],
)
def test_the_spread_is_the_posterior_s_for_every_key(kernel, size, columns, noise, rng):
    X, X_new = rng.random((size, columns)), rng.random((20, columns))
    post = jc.posterior(jc.GP(kernel, noise), X, np.zeros(size))
    deviation = np.sqrt(jc.predict(post, X_new).variance)
    for key in jax.random.split(jax.random.key(0), 6):
        spread = jc.sample_paths(key, post, 500)(X_new).std(0)
        np.testing.assert_allclose(spread, deviation, rtol=0.15)


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (Matern32, 1e-3),
        slow(Matern12, 1e-4),
        slow(Matern52, 1e-2),
        (Laplace, 1e-3),
    ],
)
def test_each_path_is_as_rough_as_the_kernel(make, step, rng):
    """Third differences see only the frequencies near one over their step."""
    kernel, stencil, weights = make(), step * np.arange(4), np.array([1, -3, 3, -1])
    X = (rng.uniform(0, 1000, (300, 1)) + stencil).reshape(-1, 1)
    with jax.enable_x64(True):
        draw = jax.jit(lambda key: draw_prior(key, kernel, 1, 512, jnp.zeros(1))(X))
        values = np.array([draw(key) for key in jax.random.split(jax.random.key(0), 10)])
    roughness = (values.reshape(10, -1, 4) @ weights).std(1)
    np.testing.assert_allclose(roughness, np.sqrt(weights @ kernel(stencil) @ weights), rtol=0.4)


def test_built_in_spectra_give_plain_draws_unless_asked():
    """A user's `spectrum` may build on them, and keep only the frequencies."""
    kernel = Matern52(0.7) * RBF(2.0)
    ((variance, frequencies),) = jax.jit(kernel.spectrum, static_argnums=(1, 2))(
        jax.random.key(0), (1, 100_000), 1
    )
    assert variance == 1
    assert np.cos(np.asarray(frequencies)).mean() == pytest.approx(
        kernel([0], [1]).item(), abs=0.01
    )


@pytest.mark.slow
def test_paths_are_smooth_in_the_parameters(rng):
    X, y = rng.random(10), rng.normal(size=10)

    @jax.jit
    def value(p):
        kernel = Matern52(p[0], p[1]) * Laplace(p[2] * 100) + RBF(p[0])
        post = jc.posterior(jc.GP(kernel, 0.1), X, y)
        return jc.sample_paths(jax.random.key(0), post, 1, features=64)(0.5).sum()

    with jax.enable_x64(True):
        p, steps = np.array([0.5, 2, 1]), 1e-8 * np.eye(3)
        differences = (jax.vmap(value)(p + steps) - jax.vmap(value)(p - steps)) / 2e-8
        assert_close(jax.grad(value)(p), differences, tolerance=1e-4)
