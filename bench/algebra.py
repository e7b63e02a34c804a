"""Every function of the Gaussian algebra, through each way that it is called."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal

import jaxcond as jc
from bench import plain
from bench.harness import compare, installed, jitted, random_cov

KEY = jax.random.key(0)


def moments(g):
    return g.mean, g.cov


def pairs(size):
    """Return each function of (mean, cov, x, other covariance), beside its plain formula."""
    half, G = size // 2, jc.Gaussian
    first, second = np.arange(half), np.arange(half, size)

    def information(m, c, x, o):
        blocks = c[:half, :half], c[half:, half:]
        return (sum(map(plain.log_determinant, blocks)) - plain.log_determinant(c)) / 2

    return {
        "condition": (
            lambda m, c, x, o: moments(jc.condition(G(m, c), first, x[:half])),
            lambda m, c, x, o: plain.condition(m, c, x[:half]),
        ),
        "log_density": (
            lambda m, c, x, o: jc.log_density(G(m, c), x),
            lambda m, c, x, o: multivariate_normal.logpdf(x, m, c),
        ),
        "marginal": (
            lambda m, c, x, o: moments(jc.marginal(G(m, c), first[::-1])),
            lambda m, c, x, o: (m[first[::-1]], c[np.ix_(first[::-1], first[::-1])]),
        ),
        "affine": (
            lambda m, c, x, o: moments(jc.affine(G(m, c), o, x, o)),
            lambda m, c, x, o: (o @ m + x, o @ c @ o.T + o),
        ),
        "observe": (
            lambda m, c, x, o: moments(jc.observe(G(m, c), o[:half], x[:half], 0.5)),
            lambda m, c, x, o: plain.observe(m, c, o[:half], x[:half], 0.5),
        ),
        "sample": (
            lambda m, c, x, o: jc.sample(KEY, G(m, c)),
            lambda m, c, x, o: (
                m + jnp.linalg.cholesky(c) @ jax.random.normal(KEY, m.shape, m.dtype)
            ),
        ),
        "leave_one_out": (
            lambda m, c, x, o: jc.leave_one_out(G(m, c), x),
            lambda m, c, x, o: plain.leave_one_out(m, c, x),
        ),
        "entropy": (
            lambda m, c, x, o: jc.entropy(G(m, c)),
            lambda m, c, x, o: (plain.log_determinant(c) + size * (1 + plain.LOG_2PI)) / 2,
        ),
        "kl_divergence": (
            lambda m, c, x, o: jc.kl_divergence(G(m, c), G(x, o)),
            plain.kl_divergence,
        ),
        "mutual_information": (
            lambda m, c, x, o: jc.mutual_information(G(m, c), first, second),
            information,
        ),
    }


def _sweep(settings, label, size, batch, wrap):
    rng = np.random.default_rng(0)
    (mean, x), (cov, other) = rng.normal(size=(2, *batch, size)), random_cov(rng, size, (2, *batch))
    args = settings.put(mean, cov, x, other)
    for name, functions in pairs(size).items():
        ours, theirs = (wrap(function, args) for function in functions)
        compare(f"{name}, {label}", ours, {"plain JAX": theirs}, settings.tolerance, rounds=3)


def eager(settings):
    _sweep(settings, "eager, D=6", 6, (), lambda f, args: lambda: f(*args))


def single(settings):
    for size in settings.pick(cpu=[6, 700], small=[6]):
        _sweep(settings, f"jit, D={size}", size, (), lambda f, args: jitted(f, *args))


def batched(settings):
    rows = settings.pick(cpu=10_000, small=100)
    _sweep(
        settings,
        f"vmap, D=6, {rows:,} rows",
        6,
        (rows,),
        lambda f, args: jitted(jax.vmap(f), *args),
    )


def derivatives(settings):
    def slope(function):
        def total(*args):
            return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(function(*args)))

        # The plain formulas read one triangle, so their gradients are compared in symmetric form.
        return lambda *args: (lambda g: g + g.T)(jax.grad(total, 1)(*args))

    rows, size = settings.pick(cpu=(10_000, 300), small=(100, 20))
    label = f"vmap of grad, D=6, {rows:,} rows"
    _sweep(settings, label, 6, (rows,), lambda f, args: jitted(jax.vmap(slope(f)), *args))
    _sweep(settings, f"grad, D={size}", size, (), lambda f, args: jitted(slope(f), *args))


def low_rank(settings):
    if not installed("numpyro"):
        return
    from numpyro.distributions import LowRankMultivariateNormal

    rng = np.random.default_rng(0)
    for size in settings.pick(cpu=[1000, 100_000], small=[100]):
        args = settings.put(
            rng.normal(size=(size, 20)), rng.uniform(1, 2, size), rng.normal(size=size)
        )
        ours = jitted(lambda f, d, x: jc.log_density(jc.Gaussian(0, jc.LowRank(f, d)), x), *args)
        theirs = jitted(lambda f, d, x: LowRankMultivariateNormal(0 * x, f, d).log_prob(x), *args)
        compare(
            f"low-rank density, D={size:,}, rank 20", ours, {"NumPyro": theirs}, settings.tolerance
        )


JOBS = [eager, single, batched, derivatives, low_rank]
