"""What the library costs inside a caller's program."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal

import jaxcond as jc
from bench import peers
from bench.harness import compare, random_cov
from bench.processes import smooth_data

ARRAYS, SIZE = 60, 4


def step(settings):
    """Time a small training step through `jax.jit`'s own dispatch, which an effect would slow."""
    rng = np.random.default_rng(0)
    weights = settings.put(*rng.normal(size=(ARRAYS, SIZE)) / ARRAYS)
    cov, x = settings.put(random_cov(rng, SIZE), rng.normal(size=SIZE))

    def training(log_density):
        def loss(weights, cov, x):
            return sum(jnp.sum(w**2) for w in weights) - log_density(x, sum(weights), cov)

        @jax.jit
        def update(weights, cov, x):
            slopes = jax.grad(loss)(weights, cov, x)
            return [w - 0.01 * slope for w, slope in zip(weights, slopes, strict=True)]

        return lambda: update(weights, cov, x)

    compare(
        f"training step with a density, {ARRAYS} arrays",
        training(lambda x, mean, cov: jc.log_density(jc.Gaussian(mean, cov), x)),
        {"plain JAX": training(multivariate_normal.logpdf)},
        settings.tolerance,
    )


def float64_inside(settings):
    """Time a likelihood that is float64 within a float32 program, beside one with x64 on."""

    def likelihood(logs, X, y):
        lengthscale, variance, noise = peers.split(logs)
        gp = jc.GP(jc.kernels.RBF(lengthscale, variance), noise)
        return jc.log_marginal_likelihood(gp, X, y)

    def with_x64(enabled, *arrays):
        function = jax.jit(jax.value_and_grad(likelihood))
        with jax.enable_x64(enabled):
            args = [jnp.asarray(x, float) for x in arrays]

        def call():
            with jax.enable_x64(enabled):
                return function(*args)

        return call

    for rows in settings.pick(cpu=[256, 1024], small=[100]):
        arrays = np.log([*np.linspace(1, 3, 8), 1.3, 0.1]), *smooth_data(rows, 8)
        compare(
            f"likelihood and gradient with x64 off, n={rows:,}",
            with_x64(False, *arrays),
            {"x64 on": with_x64(True, *arrays)},
            tolerance=1e-5,  # the arguments and the results are rounded to float32
        )


JOBS = [step, float64_inside]
