"""Every structure × function × transform × dtype, against dense textbook formulas."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcond as jc
from jaxcond.gaussian.linear import measured
from jaxcond.linalg.indices import Indices
from tests.reference import assert_close, conditional, documented, log_normal, slow

SIZE, RANK = 5, 2
OBSERVED, MASK = np.array([3, 0]), np.array([True, False, True, True, False])
SEEN, GAPS = np.flatnonzero(MASK), np.flatnonzero(~MASK)
MATRIX = np.array([[1, 0, 2, 0, -1], [0, 3, 0, 1, 1]])


def dense(factor, diagonal):
    return factor @ factor.T + jnp.diag(diagonal)


Scaled = documented("Scaled")


def scaled(*parts):
    """Return the form that the manual's reader writes."""
    deviations = jnp.sqrt(jnp.diag(dense(*parts)))
    return Scaled(deviations, dense(*parts) / jnp.outer(deviations, deviations))


STRUCTURES = {
    "dense": dense,
    "cholesky": lambda *parts: jc.Cholesky(jnp.linalg.cholesky(dense(*parts))),
    "precision": lambda *parts: jc.Precision(jnp.linalg.inv(dense(*parts))),
    "low_rank": jc.LowRank,
    "own": scaled,
}


def moments(g):
    return g.mean, g.cov


def log_det(cov):
    return jnp.linalg.slogdet(cov)[1]


def expected_impute(mean, cov, x):
    filled, schur = conditional(mean, cov, SEEN, x[SEEN], jnp)
    spread = jnp.zeros_like(cov).at[np.ix_(GAPS, GAPS)].set(schur)
    return x.at[GAPS].set(filled), jnp.diag(spread), spread


def expected_observe(mean, cov, x):
    matrix = jnp.asarray(MATRIX, cov.dtype)
    gain = (
        cov @ matrix.T @ jnp.linalg.inv(matrix @ cov @ matrix.T + jnp.eye(2, dtype=cov.dtype) / 2)
    )
    return mean + gain @ (x[:2] - matrix @ mean), cov - gain @ matrix @ cov


def expected_leave_one_out(mean, cov, x):
    others = [np.delete(np.arange(SIZE), i) for i in range(SIZE)]
    parts = [conditional(mean, cov, rest, x[rest], jnp) for rest in others]
    return jnp.stack([m[0] for m, _ in parts]), jnp.stack([c[0, 0] for _, c in parts])


def expected_kl(mean, cov, x):
    inverse = jnp.linalg.inv(cov)
    trace = jnp.diag(inverse) @ (1 + x**2)
    return (
        trace + (x - mean) @ inverse @ (x - mean) - SIZE + log_det(cov) - jnp.log1p(x**2).sum()
    ) / 2


def impute(g, x):
    result = jc.impute(g, jnp.where(MASK, x, jnp.nan))
    return result.mean, result.variance, result.cov


FUNCTIONS = {
    "fields": (
        lambda g, x: (g.variance, g.cov, g.precision, g.factored().cov),
        lambda m, c, x: (jnp.diag(c), c, jnp.linalg.inv(c), c),
    ),
    "condition": (
        lambda g, x: moments(jc.condition(g, OBSERVED, x[:2])),
        lambda m, c, x: conditional(m, c, OBSERVED, x[:2], jnp),
    ),
    "marginal": (
        lambda g, x: moments(jc.marginal(g, OBSERVED)),
        lambda m, c, x: (m[OBSERVED], c[np.ix_(OBSERVED, OBSERVED)]),
    ),
    "log_density": (jc.log_density, lambda m, c, x: log_normal(m, c, x, jnp)),
    "masked_density": (
        lambda g, x: jc.log_density(g, jnp.where(MASK, x, jnp.nan), MASK),
        lambda m, c, x: log_normal(m[SEEN], c[np.ix_(SEEN, SEEN)], x[SEEN], jnp),
    ),
    "impute": (impute, expected_impute),
    "affine": (
        lambda g, x: moments(jc.affine(g, MATRIX, x[:2], x[2:4] ** 2)),
        lambda m, c, x: (MATRIX @ m + x[:2], MATRIX @ c @ MATRIX.T + jnp.diag(x[2:4] ** 2)),
    ),
    "observe": (lambda g, x: moments(jc.observe(g, MATRIX, x[:2], 0.5)), expected_observe),
    "leave_one_out": (jc.leave_one_out, expected_leave_one_out),
    "entropy": (
        lambda g, x: jc.entropy(g),
        lambda m, c, x: log_det(2 * np.pi * np.e * c) / 2,
    ),
    "kl_divergence": (
        lambda g, x: jc.kl_divergence(jc.Gaussian(x, jnp.diag(1 + x**2)), g),
        expected_kl,
    ),
    "mutual_information": (
        lambda g, x: jc.mutual_information(g, [0, 1], [2, 3]),
        lambda m, c, x: (log_det(c[:2, :2]) + log_det(c[2:4, 2:4]) - log_det(c[:4, :4])) / 2,
    ),
}


def scalar(function):
    return lambda flat: sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(function(flat)))


def stacked(flat):
    return flat[None] * jnp.linspace(1, 1.5, 17, dtype=flat.dtype)[:, None]


TRANSFORMS = {
    "jit": lambda f: f,
    "vmap": lambda f: lambda flat: jax.vmap(f)(stacked(flat)),
    "grad": lambda f: jax.grad(scalar(f)),
    "jvp": lambda f: lambda flat: jax.jvp(f, (flat,), (jnp.cos(flat),)),
    "hessian": lambda f: jax.hessian(scalar(f)),
    "scan": lambda f: lambda flat: jax.lax.map(f, stacked(flat)[:2]),
}


def cases():
    """The quick run meets every structure × function once, and cycles through the rest."""
    variants = list(itertools.product(["float64", "float32"], TRANSFORMS))
    for (row, function), variant, (column, structure) in itertools.product(
        enumerate(FUNCTIONS), variants, enumerate(STRUCTURES)
    ):
        quick = variants[(row + 5 * column) % len(variants)]
        if quick[1] == "hessian" and structure != "dense":  # these take longest to compile
            quick = quick[0], "jit"
        case = structure, function, *variant
        yield case if variant == quick and (structure != "own" or row % 3 == 0) else slow(*case)


FLAT = np.float32(0.6 * np.random.default_rng(0).normal(size=SIZE * (3 + RANK)))


def unpack(flat):
    mean, x, diagonal, factor = jnp.split(flat, [SIZE, 2 * SIZE, 3 * SIZE])
    return mean, x, factor.reshape(SIZE, RANK), 0.5 + diagonal**2


@functools.cache
def expected(function, transform):
    def formula(flat):
        mean, x, *parts = unpack(flat)
        return FUNCTIONS[function][1](mean, dense(*parts), x)

    return jax.device_get(jax.jit(TRANSFORMS[transform](formula))(FLAT.astype(float)))


@pytest.mark.parametrize(("structure", "function", "precision", "transform"), list(cases()))
def test_matches_the_dense_formula(structure, function, precision, transform):
    """Rank promotion is strict, which refuses all that the default does and changes no value."""

    def actual(flat):
        mean, x, *parts = unpack(flat)
        return FUNCTIONS[function][0](jc.Gaussian(mean, STRUCTURES[structure](*parts)), x)

    with jax.numpy_rank_promotion("raise"):
        result = jax.jit(TRANSFORMS[transform](actual))(FLAT.astype(precision))
    assert all(leaf.dtype == precision for leaf in jax.tree.leaves(result))
    assert_close(result, expected(function, transform), np.dtype(precision))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_conditioning_yields_its_gain_and_evidence(structure):
    mean, x, *parts = unpack(FLAT.astype(float))
    g, cov = jc.Gaussian(mean, STRUCTURES[structure](*parts)), dense(*parts)
    chosen, rest, picks = Indices.between(0, 2), Indices.between(2, SIZE), jnp.eye(2, SIZE)
    by_split, _ = g.structure.split(chosen, rest, (x - mean)[:2], mean[:2], full=True)
    (_, by_measuring), _ = measured(g, picks, x[:2], jnp.zeros(()), full=True)
    gain = jnp.linalg.solve(cov[:2, :2], cov[:2]).T
    assert_close((by_split.gain, by_measuring.gain), (gain[2:], gain))
    for log_determinant, rank, quadratic, _ in by_split.evidence, by_measuring.evidence:
        score = -(log_determinant + quadratic + rank * np.log(2 * np.pi)) / 2
        assert_close(score, log_normal(mean[:2], cov[:2, :2], x[:2]))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_samples_have_the_right_moments_and_derivative(structure, rng):
    factor, diagonal = rng.normal(size=(SIZE, RANK)), rng.uniform(0.5, 1, SIZE)

    def draw(scale):
        g = jc.Gaussian(
            np.zeros((2, SIZE)), STRUCTURES[structure](scale * factor, scale**2 * diagonal)
        )
        return jc.sample(jax.random.key(0), g, (50_000,))

    draws, slopes = jax.jvp(jax.jit(draw), (1.0,), (1.0,))
    assert draws.shape == (50_000, 2, SIZE)
    assert_close(np.cov(draws.reshape(-1, SIZE).T), dense(factor, diagonal), tolerance=0.02)
    assert_close(slopes, draws)


@pytest.mark.parametrize("function", ["condition", "log_density", "observe", "leave_one_out"])
@pytest.mark.parametrize("structure", ["dense", *map(slow, ["cholesky", "precision", "low_rank"])])
def test_batch_axes_broadcast(structure, function, rng):
    factors, diagonal = rng.normal(size=(3, SIZE, RANK)), rng.uniform(0.5, 1, SIZE)
    mean, x = rng.normal(size=(4, 1, SIZE)), rng.normal(size=(2, 1, 1, SIZE))
    g = jc.Gaussian(mean, jax.vmap(STRUCTURES[structure], (0, None))(factors, diagonal))
    calls = {
        "condition": lambda: jc.condition(g, OBSERVED, x[..., :2]).mean,
        "log_density": lambda: jc.log_density(g, x),
        "observe": lambda: jc.observe(g, MATRIX, x[..., :2], 0.5).mean,
        "leave_one_out": lambda: jc.leave_one_out(g, x).mean,
    }
    expected = FUNCTIONS[function][1](mean[3, 0], dense(factors[2], diagonal), x[1, 0, 0])
    assert_close(calls[function]()[1, 3, 2], jax.tree.leaves(expected)[0])
