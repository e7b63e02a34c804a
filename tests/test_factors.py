"""The factorisations: their common interface, what they take for rounding, and their loops."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcond import kernels
from jaxcond.gp.solvers.base import Data
from jaxcond.gp.solvers.exact import Exact, Factor
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.lanes import Lanes
from jaxcond.linalg.lapack import Lapack
from jaxcond.linalg.masked import DENSITY, eliminate_masked, masked_schur
from jaxcond.linalg.pivoted import Pivoted
from jaxcond.linalg.rows import map_rows, redo_rows, scan_rows, sum_rows
from jaxcond.linalg.validity import Fault, repair
from jaxcond.linalg.whitening import whitening
from tests.reference import assert_close, random_cov, slow

EPS = np.finfo(np.float32).eps


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


def rbf(x, z, lengthscale=0.3):
    return np.exp(-0.5 * ((x[:, None] - z) / lengthscale) ** 2)


def ranks(matrices):
    results = jax.jit(lambda a: eliminate(a, []))(matrices)
    assert not results["fault"].any()
    return np.asarray(results["rank"])


@pytest.mark.parametrize("method", [Lanes, Lapack, Pivoted])
def test_every_factor_solves_and_inverts(method, rng):
    cov, side = random_cov(rng, 4, (3,)), rng.normal(size=(3, 2, 4))
    batch_axis = -1 if method is Lanes else 0

    @jax.jit
    def results(*arrays):
        cov, side = (jnp.moveaxis(x, 0, batch_axis) for x in arrays)
        factor = method(cov)
        found = factor.solve(side), factor.inverse(), factor.log_determinant()
        return [jnp.moveaxis(x, batch_axis, 0) for x in (*found, factor.shares())]

    *actual, shares = results(cov, side)
    inverse = np.linalg.inv(cov)
    assert_close(actual, [side @ inverse, inverse, np.linalg.slogdet(cov)[1]])
    assert_close(shares.prod(1), np.linalg.det(cov) / np.einsum("bii->bi", cov).prod(1))


@pytest.mark.parametrize(("size", "rank"), [(2, 1), (3, 2), (8, 1), (8, 4), (8, 7), (40, 20)])
def test_singular_matrices_get_their_rank(size, rank, rng, dtype):
    units = 10 ** rng.uniform(-3, 3, (200, size, 1))
    factors = (units * rng.normal(size=(200, size, rank))).astype(dtype)
    # Keep the directions that are there well clear of rounding.
    scaled = factors / np.linalg.norm(factors, axis=2, keepdims=True)
    factors = factors[np.linalg.svd(scaled, compute_uv=False)[:, -1] > 0.02]
    tables = factors @ rng.normal(size=(rank, 300)).astype(dtype)
    estimates = np.stack([np.cov(table) for table in tables]).astype(dtype)
    assert (ranks(np.concatenate([factors @ factors.swapaxes(1, 2), estimates])) == rank).all()


@pytest.mark.costly
def test_float32_keeps_the_pivots_that_it_resolves(rng):
    x = np.linspace(0, 1, 300)
    cov = (rbf(x, x) + 1e-5 * np.eye(300)).astype(np.float32)
    results = eliminate(cov, ["log_determinant"])
    assert results["rank"] == 300
    exact, plain = np.linalg.slogdet(cov.astype(float))[1], Lapack(cov).log_determinant()
    assert abs(results["log_determinant"] - exact) <= abs(plain - exact)
    root = jax.jit(whitening)(cov, np.ones(300, bool))
    assert root.semidefinite
    assert not root.singular
    assert ranks(rbf(x, x).astype(np.float32)) in (9, 10)

    rotations = np.linalg.qr(rng.normal(size=(100, 8, 8)))[0]
    covs = (rotations * np.geomspace(1, 1e-7, 8)) @ rotations.swapaxes(1, 2)
    assert np.mean(ranks(covs.astype(np.float32)) == 8) > 0.8


def test_a_schur_complement_keeps_what_float32_resolves():
    cov = (np.ones((41, 41)) + np.diag([0] + [60 * EPS] * 39 + [0])).astype(np.float32)
    blocks = Indices.between(0, 1), Indices.between(1, 41)
    schur = eliminate(cov, ["schur"], blocks=blocks)["schur"]
    np.testing.assert_allclose(schur, np.diag([60 * EPS] * 39 + [0]), rtol=1e-5)


def test_repair_keeps_every_variance_above_its_floor():
    matrix = np.tile(np.diag([1.7 * EPS, 1, -EPS]).astype(np.float32), (2, 1, 1))
    ones = np.ones(3, np.float32)
    repaired, fault = repair(matrix, ones, np.array([0, 2 * EPS]))
    np.testing.assert_allclose(repaired, [np.diag([x, 1, 0]) for x in (1.7 * EPS, 0)], rtol=1e-6)
    assert fault.dtype == np.int8
    assert not fault.any()
    assert (repair(matrix, ones, flag_doubt=True)[1] == Fault.DOUBTFUL).all()
    assert repair(np.diag(-ones), ones)[1] == Fault.INDEFINITE
    assert repair(np.diag(ones), ones, flag_doubt=True)[1] == 0


def test_repair_keeps_a_small_predictive_covariance():
    x, new = np.linspace(0, 1, 40), np.linspace(0, 1, 300)
    lower = np.linalg.cholesky(rbf(x, x) + 1e-4 * np.eye(40))
    whitened = np.linalg.solve(lower, rbf(x, new)).astype(np.float32)
    cov = rbf(new, new).astype(np.float32) - whitened.T @ whitened
    repaired, fault = repair(cov, np.ones(300, np.float32), margin=30)
    assert fault == 0
    np.testing.assert_allclose(np.diag(repaired), np.diag(cov), rtol=0.1)
    np.testing.assert_allclose(repaired, cov, atol=15 * EPS)
    assert ranks(repaired) > 0


def observations(x, y, noise, present=True):
    x, y, noise, present = np.broadcast_arrays(x, y, float(noise), present)
    return Data(x[:, None], np.where(present, y, 0)[:, None], noise, present)


@jax.jit
def condition_then_extend(first, more):
    kernel, room = kernels.RBF(0.3), len(more.X)
    factor = Exact().condition(kernel, first)[0].with_room(room)
    extended, *flags = factor.extended(kernel, more, len(first.X), room)
    return Factor.with_room(dataclasses.replace(extended, upper=factor.upper), 0), flags


@pytest.mark.parametrize("count", [6, 40])
def test_a_traced_update_leaves_out_what_is_determined(count):
    x = np.linspace(0, 1, count)
    more, present = np.array([x[2], 9, 1.6, 1.6, 2.5]), np.array([1, 0, 1, 1, 1], bool)
    first = observations(x, np.sin(x), 0)
    factor, flags = condition_then_extend(first, observations(more, np.sin(more), 0, present))
    assert flags == [True, False, False]
    points = np.concatenate([x, more[present]])
    mean, variance = factor.moments(kernels.RBF(0.3), points[:, None], None)
    np.testing.assert_allclose(mean[:, 0], np.sin(points), atol=1e-6)
    np.testing.assert_allclose(variance, 0, atol=1e-7)
    assert not np.tril(factor.upper, -1).any()
    shifted = observations(more, np.sin(more) + np.eye(5)[0], 0, present)
    assert condition_then_extend(first, shifted)[1] == [True, False, True]


def test_a_long_run_of_noise_free_updates_interpolates(rng):
    kernel, extend = kernels.RBF(0.3), jax.jit(Factor.extended)
    for x in rng.uniform(0, 3, (5, 45)):
        first = observations(x[:5], np.sin(x[:5]), 0)
        factor = jax.jit(Exact.condition)(Exact(), kernel, first)[0].with_room(40)
        for row in range(5, 45):
            more = observations(x[[row]], np.sin(x[[row]]), 0)
            extended, _, *failures = extend(factor, kernel, more, row, 45 - row)
            factor = dataclasses.replace(extended, upper=factor.upper)
            assert not any(failures)
        mean = factor.moments(kernel, x[:, None], None)[0]
        np.testing.assert_allclose(mean[:, 0], np.sin(x), atol=1e-4)


@pytest.mark.costly
def test_an_update_has_the_derivatives_of_conditioning_at_once():
    x = np.array([0, 0.2, 0.5, 0.7, 1, 0.9, 0.1])
    data = observations(x, np.sin(x), 0.01)

    def updated(data):
        parts = [jax.tree.map(lambda a, s=s: a[s], data) for s in (slice(5), slice(5, None))]
        factor, flags = condition_then_extend(*parts)
        return factor.gram[0, 0], flags

    def at_once(X):
        return Exact().evidence(kernels.RBF(0.3), data._replace(X=X)).gram[0, 0]

    slope, flags = jax.grad(lambda X: updated(data._replace(X=X)), has_aux=True)(data.X)
    assert not any(flags)
    assert_close(slope, jax.grad(at_once)(data.X))


@pytest.mark.parametrize("count", [3, 8, 11])
def test_the_loops_over_chunks_agree(count):
    x, shared = jnp.arange(1.0, count + 1), jnp.full(1, 2.0)

    def total(x):
        return sum_rows(lambda real, x, y: jnp.sum(real * x * y), (x, shared), 4)

    assert_close(map_rows(jnp.multiply, (x, shared), 4), 2 * x)
    assert_close(scan_rows(jnp.multiply, (x, shared), 4), 2 * x)
    assert_close(jax.value_and_grad(total)(x), (2 * x.sum(), 2 + 0 * x))
    for flags in x % 5 == 1, x < 0:
        assert_close(redo_rows(jnp.multiply, (x, shared), x, flags, 4), x + x * flags)


@pytest.mark.parametrize("rows", [2, slow(6000)])
@pytest.mark.costly
def test_float32_stays_float32_with_x64_on(rows, rng):
    cov, values = random_cov(rng, 5), rng.normal(size=(rows, 5))
    mask, blocks = rng.uniform(size=(rows, 5)) < 0.7, (Indices.between(0, 3), Indices.between(3, 5))
    wanted = [*DENSITY, "shift", "schur", "weights", "gain", "inverse", "root", "inverse_root"]

    def total(cov, values):
        each = cov[None] * (1 + values[:20, :1, None] ** 2)
        results = [
            eliminate(each, wanted, values[:20, :3], blocks=blocks),
            eliminate_masked(cov, DENSITY, mask, values, values[0] / 2),
            masked_schur(cov, mask[:2]),
            repair(each, jnp.diag(cov)),
        ]
        floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
        assert all(x.dtype == cov.dtype for x in floats)
        return sum(x.mean() for x in floats)

    both = jax.jit(jax.value_and_grad(total, (0, 1)))
    narrow = both(cov.astype(np.float32), values.astype(np.float32))
    assert all(x.dtype == np.float32 for x in jax.tree.leaves(narrow))
    assert_close(narrow, both(cov, values), np.float32)
