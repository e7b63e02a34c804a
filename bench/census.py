"""Compile each main job for an H100, on any machine, and print the compiler's counts."""

import functools
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import jaxcond as jc
from bench import counter, plain
from jaxcond.fitting import em

HEADER = (
    "| Job | Launches | Waits | GB written | GB of scratch | Gflop |\n|---|--:|--:|--:|--:|--:|"
)
MILLION = 1_000_000
# The library's sort asks a real card for the size of its scratch. XLA's own is one launch too.
OPTIONS = {"xla_gpu_enable_cub_radix_sort": False}


class Job(NamedTuple):
    name: str
    ours: Callable
    formula: Callable | None
    shapes: list[tuple[int, ...]]
    dtype: str = "float32"
    branches: tuple[tuple[str, int], ...] = ()  # for `counter.count`


def summed(function):
    """Return the gradient of the sum of the squared results, in the first argument."""
    return function and jax.grad(
        lambda *args: sum(jnp.sum(x**2) for x in jax.tree.leaves(function(*args)))
    )


def with_gradient(job):
    return job, job._replace(
        name="its gradient", ours=summed(job.ours), formula=summed(job.formula)
    )


def conditioning():
    def condition(cov, mean, values):
        result = jc.condition(jc.Gaussian(mean, cov), np.arange(len(values)), values)
        return result.mean, result.cov

    def by_formula(cov, mean, values):
        return plain.condition(mean, cov, values)

    def density(cov, mean, x):
        return jc.log_density(jc.Gaussian(mean, cov), x)

    def by_scipy(cov, mean, x):
        return jax.scipy.stats.multivariate_normal.logpdf(x, mean, cov)

    for name, pair, share in (
        ("condition", (condition, by_formula), 2),
        ("log_density", (density, by_scipy), 1),
    ):
        for size in 4, 8, 16, 32:
            shapes = [(MILLION, size, size), (MILLION, size), (MILLION, size // share)]
            yield from with_gradient(Job(f"`{name}`, D={size}", *map(jax.vmap, pair), shapes))


def missing():
    def impute(cov, mean, x):
        return jc.impute(jc.Gaussian(mean, cov), x).mean

    def density(cov, mean, x):
        return jc.log_density(jc.Gaussian(mean, cov), x, ~jnp.isnan(x))

    def by_rows(formula):
        return lambda cov, mean, x: jax.vmap(formula, (None, None, 0))(mean, cov, x)

    def job(name, ours, formula, rows, size, padding):
        """`padding` numbers the padded size that holds a tenth of the columns."""
        shapes = [(size, size), (size,), (rows, size)]
        name = f"{name}, {rows:,} × {size:,}"
        return Job(name, ours, by_rows(formula), shapes, branches=(("case", padding),))

    yield from with_gradient(job("`impute`", impute, plain.impute, MILLION, 64, 1))
    yield job("`impute`", impute, plain.impute, 20_000, 1000, 8)
    yield from with_gradient(job("masked density", density, plain.masked_density, MILLION, 32, 0))
    for rows, size, padding in (1024, 500, 6), (MILLION, 32, 0):
        name, shapes = (
            f"a step of `fit_gaussian`, {rows:,} × {size}",
            [(rows, size), (size + 1, size)],
        )
        yield Job(name, em.STEP_SUMS[True], None, shapes, "float64", (("case", padding),))


def processes():
    def likelihood(kind, solver, scales, X, y):
        gp = jc.GP(kind(scales[2:], scales[0]), scales[1], solver=solver)
        return jc.log_marginal_likelihood(gp, X, y)

    def job(name, kind, solver, formula, rows, columns):
        ours, shapes = functools.partial(likelihood, kind, solver), [(rows, columns), (rows,)]
        return Job(f"{name}, n={rows:,}", ours, formula, [(columns + 2,), *shapes], "float64")

    def dense(scales, X, y):
        return plain.gp_likelihood(scales[2:], *scales[:2], X, y)

    def by_scan(scales, X, y):
        return plain.matern32_by_scan(scales[2], *scales[:2], X[:, 0], y)

    def predict(scales, X, y, X_new):
        post = jc.posterior(jc.GP(rbf(scales[2:], scales[0]), scales[1]), X, y)
        return jc.predict(post, X_new).mean, jc.predict(post, X_new).variance

    rbf, matern, solvers = jc.kernels.RBF, jc.kernels.Matern32, jc.solvers
    rng = np.random.default_rng(0)
    for rows in 2000, 10_000:
        yield from with_gradient(job("`Exact`", rbf, solvers.Exact(), dense, rows, 8))
    shapes = [(10,), (10_000, 8), (10_000,), (100_000, 8)]
    yield Job("its posterior at 100,000 points", predict, None, shapes, "float64")
    # XLA's compile time grows with the steps of a loop, and the formula takes one for each point.
    for rows, formula in (10_000, by_scan), (MILLION, None):
        yield from with_gradient(
            job("`StateSpace`", matern, solvers.StateSpace(), formula, rows, 1)
        )
    inducing = solvers.Inducing(rng.normal(size=(512, 8)))
    value, gradient = with_gradient(job("`Inducing(512)`", rbf, inducing, None, MILLION, 8))
    yield from (value, gradient)
    yield gradient._replace(name="with nearly redundant points", branches=(("rare", True),))
    gp = jc.prepare(jc.GP(matern(), solver=solvers.Vecchia()), rng.uniform(size=(100_000, 2)))
    yield from with_gradient(job("`Vecchia(30)`", matern, gp.solver, None, 100_000, 2))


@functools.cache
def _card():
    jax.devices()  # loads the CUDA plugin
    figures = pathlib.Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc("", "cuda", target_config=figures, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def census(function, job):
    """Return one function's cells of the table."""
    if function is None:
        return ["–"] * 5
    with jax.enable_x64(job.dtype == "float64"):
        arguments = [jax.ShapeDtypeStruct(x, job.dtype, sharding=_card()) for x in job.shapes]
        compiled = jax.jit(function).lower(*arguments).compile(OPTIONS)
    counts = counter.count(compiled.as_text(), **dict(job.branches))
    sizes = counts["written"], compiled.memory_analysis().temp_size_in_bytes
    whole = f"{counts['launches']:,}", f"{counts['waits']:,}"
    return [*whole, *(f"{size / 1e9:,.2f}" for size in sizes), f"{counts['flops'] / 1e9:,.0f}"]


def report(small):
    jobs = [*conditioning(), *missing(), *processes()]
    print("Each cell is jaxcond's count / the plain formula's. These are not timings.\n")
    print(HEADER)
    for job in jobs[:2] if small else jobs:
        pairs = zip(census(job.ours, job), census(job.formula, job), strict=True)
        print(f"| {job.name} | " + " | ".join(map(" / ".join, pairs)) + " |", flush=True)
        jax.clear_caches()
