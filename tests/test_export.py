"""Everything lowers for GPUs and TPUs: in float32, at full precision, with no host callback."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcond as jc
from jaxcond import kernels, solvers
from jaxcond.fitting import em, factors
from tests.reference import slow
from tests.test_conformance import FUNCTIONS, RANK, SIZE

X = np.linspace(0, 9, 100, dtype=np.float32)
SOLVERS = [solvers.Exact(), solvers.StateSpace(), solvers.Vecchia(5), solvers.Inducing(8)]


@pytest.fixture(autouse=True)
def float32_throughout(x64_off):
    with jc.working_dtype("float32"):
        yield


def assert_lowers(function, *args):
    with jax.numpy_dtype_promotion("strict"):
        text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*args).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert all("[HIGHEST, HIGHEST]" in product for product in products)
    assert not re.search(r"xla_cpu_small_call|custom_call @\w*callback|xf64>|<f64>", text)


def with_gradient(function):
    return jax.value_and_grad(lambda *args: sum(x.sum() for x in jax.tree.leaves(function(*args))))


@pytest.mark.parametrize("structure", ["dense", *map(slow, ["cholesky", "precision", "low_rank"])])
@pytest.mark.costly
def test_gaussian_functions(structure):
    def everything(factor, x):
        cov = jnp.einsum("ir,jr->ij", factor, factor, precision="highest") + jnp.eye(SIZE)
        forms = {"dense": cov, "cholesky": jc.Cholesky(cov), "precision": jc.Precision(cov)}
        g = jc.Gaussian(x, forms.get(structure, jc.LowRank(factor, 1)))
        blocks = jc.block_inverse(jc.partition(cov, [1])), jc.schur_complement(cov, [1])
        return (
            [ours(g, x) for ours, _ in FUNCTIONS.values()],
            jc.sample(jax.random.key(0), g),
            blocks,
        )

    assert_lowers(
        with_gradient(jax.vmap(everything)), jnp.ones((20, SIZE, RANK)), jnp.ones((20, SIZE))
    )


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)
@pytest.mark.costly
def test_process_functions(solver):
    solver = jc.prepare(jc.GP(kernels.Matern32(), solver=solver), X).solver

    def everything(kernel, y):
        gp = jc.GP(kernel, 0.1, jc.Trend(0), solver)
        post = jc.posterior(gp, X, y)
        results = [jc.log_marginal_likelihood(gp, X, y), jc.predict(post, y[:3]).cov]
        if isinstance(solver, solvers.Exact):
            post = jc.update(post, y[:2], y[:2])
            results += [jc.cross_validate(post), jc.sample_paths(jax.random.key(0), post, 2, 8)(y)]
        return results

    assert_lowers(with_gradient(everything), kernels.Matern32(), X)


@pytest.mark.parametrize("optimizer", [None, slow(optax.adam(0.1))])
def test_the_optax_loop(optimizer):
    assert_lowers(lambda y: jc.fit(jc.GP(kernels.RBF()), X, y, optimizer, starts=1), X)


def test_steps_of_the_table_fits():
    rows = jnp.ones((5000, 8))
    for sums in em.STEP_SUMS.values():
        assert_lowers(sums, rows, jnp.ones((9, 8)))
    assert_lowers(factors.loss_and_slopes, rows, jnp.ones(8 * 4))
