"""Many small covariances: conditioning, and the density's gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal

import jaxcond as jc
from bench import plain
from bench.harness import compare, jitted, random_cov


def batches(settings):
    rng = np.random.default_rng(0)
    for size in settings.pick(
        cpu=[2, 4, 8, 12, 16, 24, 32, 64], small=[4], accelerator=[4, 8, 16, 32]
    ):
        rows = settings.pick(
            cpu=min(20_000, 2_000_000 // size**2),
            small=500,
            accelerator=1_000_000 // max(1, size // 16) ** 3,
        )
        cov = np.resize(random_cov(rng, size, (min(rows, 20_000),)), (rows, size, size))
        yield f"D={size}, {rows:,} rows", *settings.put(*rng.normal(size=(2, rows, size)), cov)


def condition(settings):
    def ours(mean, cov, values):
        result = jc.condition(jc.Gaussian(mean, cov), np.arange(len(values)), values)
        return result.mean, result.cov

    for name, mean, x, cov in batches(settings):
        args = mean, cov, x[:, : x.shape[1] // 2]
        peers = {"Cholesky formula": jitted(jax.vmap(plain.condition), *args)}
        moved = 1.25 * cov.nbytes + 2 * mean.nbytes
        compare(
            f"condition, {name}",
            jitted(jax.vmap(ours), *args),
            peers,
            settings.tolerance,
            bytes_moved=moved,
        )


def gradient(settings):
    def summed(density):
        return jax.grad(lambda cov, mean, x: jax.vmap(density)(x, mean, cov).sum())

    for name, mean, x, cov in batches(settings):
        ours = jitted(
            summed(lambda x, *parts: jc.log_density(jc.Gaussian(*parts), x)), cov, mean, x
        )
        peers = {"jax.scipy.stats": jitted(summed(multivariate_normal.logpdf), cov, mean, x)}
        moved = 2 * (cov.nbytes + mean.nbytes)
        compare(f"density gradient, {name}", ours, peers, settings.tolerance, bytes_moved=moved)


def bandwidth(settings):
    """The rate of a plain copy, against which to read the rates of the two jobs above."""
    x = jnp.ones(settings.pick(cpu=2_000_000, small=10_000, accelerator=2**28), settings.dtype)
    copy = jitted(jnp.negative, x)
    compare("a copy", copy, {"the same": jitted(jnp.negative, x)}, 0, bytes_moved=2 * x.nbytes)


JOBS = [bandwidth, condition, gradient]
