"""Seeded properties: every way of calling a function agrees, and float32 is used in full."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal

import jaxcond as jc
from bench import plain
from jaxcond import kernels, solvers
from tests.reference import assert_close, slow

pytestmark = pytest.mark.usefixtures("x64_off")

# The members, the rows that share a covariance and the dimension are equal in number, so that an
# axis in the wrong place gives wrong values and not an error.
MEMBERS = SIZE = 3
KEY = jax.random.key(0)
GAPS = np.eye(SIZE, dtype=bool)
MATRIX = np.array([[1, 0.5, -1], [0, 2, 0.25], [0.5, 0, 1]])
T, NEW = np.array([0, 0.5, 1.25, 2, 3, 3.5, 4.75, 6]), np.array([0.75, 2.5, 5])


class Equicorrelated(jc.Covariance):
    """A user's form, with the two members that one needs."""

    variances: jax.Array

    @property
    def shape(self):
        return self.variances.shape

    def as_matrix(self):
        sd = self.variances**0.5
        return sd[..., :, None] * sd[..., None, :] * (1 + jnp.eye(SIZE, dtype=sd.dtype)) / 2


FORMS = {
    "dense": lambda m: m["cov"],
    "cholesky": lambda m: jc.Cholesky(m["lower"]),
    "precision": lambda m: jc.Precision(m["cov"]),
    "low_rank": lambda m: jc.LowRank(m["lower"][:, :2], m["diagonal"]),
    "custom": lambda m: Equicorrelated(m["diagonal"]),
}
SOLVERS = {
    "exact": solvers.Exact(),
    "state_space": solvers.StateSpace(),
    "vecchia": solvers.Vecchia(4),
    "inducing": solvers.Inducing(4),
}


def draw_members(seed):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(MEMBERS, SIZE, 4 * SIZE))
    cov = factor @ factor.mT / (4 * SIZE) * np.array([0.5, 2, 8])[:, None, None]
    members = {
        "cov": cov,
        "lower": np.linalg.cholesky(cov),
        "diagonal": rng.uniform(0.5, 2, (MEMBERS, SIZE)),
        "mean": rng.normal(size=(MEMBERS, SIZE, SIZE)),
        "lengthscale": rng.uniform(1, 2, MEMBERS),
        "y": np.sin(T + rng.uniform(0, 6, (MEMBERS, 1))) + 0.2 * rng.normal(size=(MEMBERS, len(T))),
    }
    return jax.tree.map(lambda x: x.astype(np.float32).astype(float), members)


def moments(g):
    return g.mean, g.variance, g.cov + np.zeros((*g.mean.shape, 1), g.mean.dtype)


def whole(result):
    return result


def of_fit(fit):
    return fit.log_likelihood


def at_new(post):
    return moments(jc.predict(post, NEW))


ROWS = np.array([[0.5, -1, 2], [1.5, 0.25, -0.75], [-2, 1, 0]])
OTHER = jc.Gaussian(ROWS[0], MATRIX @ MATRIX.T)

# Each function has a call, and a way to read numbers from its result.
OF_A_GAUSSIAN = {
    "condition": (lambda g: jc.condition(g, [1], ROWS[:, :1]), moments),
    "marginal": (lambda g: jc.marginal(g, [2, 0]), moments),
    "impute": (lambda g: jc.impute(g, np.where(GAPS, np.nan, ROWS)), moments),
    "affine": (lambda g: jc.affine(g, MATRIX, 1.0, 0.5), moments),
    "observe": (lambda g: jc.observe(g, MATRIX, ROWS, 0.5), moments),
    "leave_one_out": (lambda g: jc.leave_one_out(g, ROWS), whole),
    "log_density": (lambda g: (jc.log_density(g, ROWS), jc.log_density(g, ROWS, ~GAPS)), whole),
    "entropy": (jc.entropy, whole),
    "kl_divergence": (lambda g: (jc.kl_divergence(g, OTHER), jc.kl_divergence(OTHER, g)), whole),
    "mutual_information": (lambda g: jc.mutual_information(g, [0], [1, 2]), whole),
    "sample": (lambda g: jc.sample(KEY, g), whole),
}
OF_A_MATRIX = {
    "partition": (lambda cov: jc.partition(cov, [1]), whole),
    "schur_complement": (lambda cov: jc.schur_complement(cov, [1]), whole),
    "block_inverse": (lambda cov: jc.block_inverse(jc.partition(cov, [1])), whole),
}
OF_A_MODEL = {
    "log_marginal_likelihood": (lambda gp, y: jc.log_marginal_likelihood(gp, T, y), whole),
    "posterior": (lambda gp, y: jc.posterior(gp, T, y), at_new),
    "unconstrain": (lambda gp, y: jc.unconstrain(gp), lambda gp: gp.kernel.lengthscale),
    "constrain": (lambda gp, y: jc.constrain(gp), lambda gp: gp.kernel.lengthscale),
}
OF_A_POSTERIOR = {
    "predict": (lambda post: jc.predict(post, NEW, noisy=True), moments),
    "update": (lambda post: jc.update(post, NEW[:1] + 1, ROWS[0, :1]), at_new),
    "cross_validate": (jc.cross_validate, whole),
    "sample_paths": (lambda post: jc.sample_paths(KEY, post, 3, 8), lambda paths: paths(NEW)),
}
FITS = {"fit": (lambda gp, y: jc.fit(gp, T, y, fixed="noise", starts=1), of_fit)}
EXCEPTIONS = {
    "explain": "takes a function, and is itself a transform",
    "working_dtype": "is a context, and takes no arrays",
    "load": "reads a file",
    "prepare": "chooses neighbours on the host, so that the other functions can be traced",
    "fit_gaussian": "reads a table in chunks on the host, and decides there when to stop",
}


def test_every_public_function_is_in_a_table():
    public = {name: getattr(jc, name) for name in jc.__all__}
    functions = {name for name, x in public.items() if callable(x) and not inspect.isclass(x)}
    tables = OF_A_GAUSSIAN | OF_A_MATRIX | OF_A_MODEL | OF_A_POSTERIOR | FITS
    assert functions == set(tables | EXCEPTIONS)


def assert_every_way_agrees(table, arguments, stacked_input=(), tolerance=1e-4):
    """Compare the eager float64 results, member by member, with those of each other way.

    The functions named in `stacked_input` are also given stacked arguments, outside `vmap`.
    """

    def call(member):
        inputs = arguments(member)
        return {name: function(*inputs) for name, (function, _) in table.items()}

    def read(results):
        return {name: table[name][1](result) for name, result in results.items()}

    def both(member):
        results = call(member)
        return read(results), results, arguments(member)

    def by_member(function, members):
        results = [function({key: x[i] for key, x in members.items()}) for i in range(MEMBERS)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *results)

    def eager(member):
        return read(call(member))

    jitted, mapped = jax.jit(eager), jax.jit(jax.vmap(both))
    of_stacked = jax.jit(lambda args: read({name: table[name][0](*args) for name in stacked_input}))
    read_outside = jax.jit(read)
    for seed in range(3):
        members = draw_members(seed)
        inside, stacked, inputs = mapped(members)
        ways = {
            "jit": by_member(jitted, members),
            "inside vmap": inside,
            "stacked, then read": read_outside(stacked),
            "of stacked arguments": of_stacked(inputs),
        }
        expected = by_member(eager, members)
        for way, results in ways.items():
            for name, result in results.items():
                try:
                    assert_close(result, expected[name], tolerance=tolerance)
                except AssertionError as error:
                    error.add_note(f"{name}, {way}, seed {seed}")
                    raise


@pytest.mark.parametrize("form", ["dense", *map(slow, list(FORMS)[1:])])
@pytest.mark.costly
def test_the_algebra_agrees_eagerly_under_jit_inside_vmap_and_stacked(form):
    def arguments(member):
        return [jc.Gaussian(member["mean"], FORMS[form](member))]

    # A batch of Gaussians draws other numbers from one key than each of its members does.
    assert_every_way_agrees(OF_A_GAUSSIAN, arguments, set(OF_A_GAUSSIAN) - {"sample"})


@pytest.mark.costly
def test_a_users_form_agrees_with_its_matrix():
    member = jax.tree.map(lambda x: x[0], draw_members(0))
    sd = member["diagonal"] ** 0.5
    covs = FORMS["custom"](member), np.outer(sd, sd) * (1 + np.eye(SIZE)) / 2
    for function, read in OF_A_GAUSSIAN.values():
        assert_close(*(read(function(jc.Gaussian(member["mean"], cov))) for cov in covs))


@pytest.mark.costly
def test_the_blocks_agree_eagerly_under_jit_inside_vmap_and_stacked():
    assert_every_way_agrees(OF_A_MATRIX, lambda member: [member["cov"]], OF_A_MATRIX)


def model_and_targets(solver):
    solver = jc.prepare(jc.GP(kernels.Matern32(), 0.125, solver=SOLVERS[solver]), T).solver
    return lambda m: (jc.GP(kernels.Matern32(m["lengthscale"]), 0.125, 0.5, solver), m["y"])


@pytest.mark.parametrize("solver", ["exact", *map(slow, list(SOLVERS)[1:])])
@pytest.mark.costly
def test_models_agree_eagerly_under_jit_inside_vmap_and_stacked(solver):
    assert_every_way_agrees(OF_A_MODEL, model_and_targets(solver), ["constrain", "unconstrain"])


@pytest.mark.parametrize("solver", ["exact", slow("state_space"), slow("inducing")])
@pytest.mark.costly
def test_posteriors_agree_eagerly_under_jit_inside_vmap_and_stacked(solver):
    build = model_and_targets(solver)
    names = ["predict", "update"] if solver == "inducing" else list(OF_A_POSTERIOR)

    def arguments(member):
        gp, y = build(member)
        return [jc.posterior(gp, T, y)]

    table = {name: OF_A_POSTERIOR[name] for name in names}
    assert_every_way_agrees(table, arguments, set(names) - {"sample_paths"})


@pytest.mark.costly
def test_fits_agree_eagerly_under_jit_inside_vmap_and_stacked():
    assert_every_way_agrees(FITS, model_and_targets("exact"), tolerance=1e-3)


# Float32 against the plain float32 formula


DRAWS, DIMENSION, HALF = 200, 6, 3
CONDITION_NUMBERS = 10.0 ** np.arange(10)
# The most that the RMS error may exceed the formula's by. On these draws, the same formula with its
# Cholesky factorisation summed in another order reaches 2.3.
LUCK = 3
# A formula has failed once it gives NaN, or its RMS error is this fraction of the answer's size.
# Its factorisation has failed once some draw's inverse is off by that much.
FAILED = 0.1


def mean_and_cov(g):
    return g.mean, g.cov


def plain_information(cov):
    blocks = cov[:HALF, :HALF], cov[HALF:, HALF:]
    return (sum(map(plain.log_determinant, blocks)) - plain.log_determinant(cov)) / 2


def ours(mean, cov, x, matrix):
    g, first, seen = jc.Gaussian(mean, cov), np.arange(HALF), np.arange(DIMENSION) % 3 > 0
    return {
        "condition": mean_and_cov(jc.condition(g, first, x[:HALF])),
        "condition_on_all_but_one": mean_and_cov(jc.condition(g, np.arange(DIMENSION - 1), x[:-1])),
        "schur_complement": jc.schur_complement(cov, first),
        "impute": jc.impute(g, jnp.where(seen, x, np.nan)).mean,
        "log_density": jc.log_density(g, x),
        "masked_density": jc.log_density(g, x, seen),
        "affine": mean_and_cov(jc.affine(g, matrix)),
        "observe": mean_and_cov(jc.observe(g, matrix, matrix @ x, 2.0**-14)),
        "leave_one_out": tuple(jc.leave_one_out(g, x)),
        "entropy": jc.entropy(g),
        "kl_divergence": jc.kl_divergence(jc.Gaussian(x, cov / 2), g),
        "mutual_information": jc.mutual_information(g, first, first + HALF),
        "block_inverse": jc.block_inverse(jc.partition(cov, first)).uu,
    }


def formulas(mean, cov, x, matrix):
    gappy = jnp.where(np.arange(DIMENSION) % 3 > 0, x, np.nan)
    return {
        "condition": plain.condition(mean, cov, x[:HALF]),
        "condition_on_all_but_one": plain.condition(mean, cov, x[:-1]),
        "schur_complement": plain.condition(mean, cov, x[:HALF])[1],
        "impute": plain.impute(mean, cov, gappy),
        "log_density": multivariate_normal.logpdf(x, mean, cov),
        "masked_density": plain.masked_density(mean, cov, gappy),
        "affine": (matrix @ mean, matrix @ cov @ matrix.T),
        "observe": plain.observe(mean, cov, matrix, matrix @ x, 2.0**-14),
        "leave_one_out": plain.leave_one_out(mean, cov, x),
        "entropy": (plain.log_determinant(cov) + DIMENSION * (1 + plain.LOG_2PI)) / 2,
        "kl_divergence": plain.kl_divergence(x, cov / 2, mean, cov),
        "mutual_information": plain_information(cov),
        "block_inverse": plain.inverse(cov)[HALF:, HALF:],
    }


def draw_problems():
    """Return float32 arguments, with a leading axis of condition numbers times draws."""
    rng, shape = np.random.default_rng(0), (len(CONDITION_NUMBERS), DRAWS, DIMENSION)
    spectrum = CONDITION_NUMBERS[:, None, None, None] ** -np.linspace(0, 1, DIMENSION)
    root = np.linalg.qr(rng.normal(size=(*shape, DIMENSION)))[0] * spectrum**0.5
    cov, mean = root @ root.mT, 0.1 * rng.normal(size=shape)
    x = mean + (root @ rng.normal(size=(*shape, 1)))[..., 0]
    arguments = mean, (cov + cov.mT) / 2, x, rng.normal(size=(*shape[:2], HALF, DIMENSION))
    return [np.float32(a).reshape(-1, *a.shape[2:]) for a in arguments]


@functools.cache
def results(way):
    problems = draw_problems()
    if way == "float64":
        with jax.enable_x64(True):
            return jax.device_get(jax.jit(jax.vmap(formulas))(*map(np.float64, problems)))
    if way == "one_by_one":  # a batch and a single problem take different routes
        return jax.device_get(
            jax.jit(lambda *args: jax.lax.map(lambda a: ours(*a), args))(*problems)
        )
    return jax.device_get(jax.jit(jax.vmap(formulas if way == "plain" else ours))(*problems))


def rms(x):
    return np.sqrt(np.mean(np.reshape(x, (len(CONDITION_NUMBERS), -1)) ** 2, axis=1))


@pytest.mark.parametrize("way", ["batched", "one_by_one"])
@pytest.mark.parametrize(
    "name",
    [
        "condition",
        "condition_on_all_but_one",
        "schur_complement",
        "impute",
        "log_density",
        "masked_density",
        "affine",
        "observe",
        "leave_one_out",
        "entropy",
        "kl_divergence",
        "mutual_information",
        "block_inverse",
    ],
)
@pytest.mark.costly
def test_float32_is_no_worse_than_the_plain_formula(name, way):
    outputs = (jax.tree.leaves(results(each)[name]) for each in (way, "plain", "float64"))
    # Rounding leaves some of the worst matrices indefinite, and those may be refused.
    valid = np.isfinite(rms(results("float64")["entropy"]))
    inverse, exact = (results(each)["block_inverse"] for each in ("plain", "float64"))
    misses = abs(inverse - exact).max((1, 2)) / abs(exact).max((1, 2))
    valid &= misses.reshape(len(valid), -1).max(1) <= FAILED
    assert valid[CONDITION_NUMBERS <= 1e6].all()
    for actual, formula, exact in zip(*outputs, strict=True):
        assert actual.dtype == np.float32
        size, error, plain_error = rms(exact), rms(actual - exact), rms(formula - exact)
        floor = 2 * np.finfo(np.float32).eps * np.maximum(size, 1 if exact.ndim == 1 else 0)
        works = np.logical_and.accumulate(valid & (plain_error <= FAILED * size + floor))
        assert works[:5].all()
        ratios = (error / (plain_error + floor))[works]
        assert (ratios <= LUCK).all(), f"at condition numbers 1, 10, ...: {ratios.round(2)}"
