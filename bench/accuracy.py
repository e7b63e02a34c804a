"""The error of each internal path against mpmath, beside that of LAPACK's Cholesky formula."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import scipy.linalg

import jaxcond as jc

SIZE, OBSERVED, DRAWS = 8, 5, 16
CONDITIONS = {np.float64: [1e1, 1e4, 1e8, 1e11, 1e14], np.float32: [1e1, 1e3, 1e5, 1e6]}
MAX_RATIO = 10


def textbook(cov, x, cholesky, solve, log):
    """Return the conditional mean and variances given the first coordinates, and their density."""
    lower = cholesky(cov[:OBSERVED, :OBSERVED])
    cross, whitened = (
        solve(lower, cov[:OBSERVED, OBSERVED:]),
        solve(lower, x[:OBSERVED, None])[:, 0],
    )
    score = (
        -whitened @ whitened / 2 - sum(map(log, np.diag(lower))) - OBSERVED * np.log(2 * np.pi) / 2
    )
    return whitened @ cross, np.diag(cov)[OBSERVED:] - (cross**2).sum(0), score


def exact(cov, x):
    def wrap(function):
        return lambda *arrays: np.array(
            function(*(mpmath.matrix(a.tolist()) for a in arrays)).tolist()
        )

    with mpmath.workdps(50):
        cov, x = (np.vectorize(mpmath.mpf)(a.astype(float)) for a in (cov, x))
        return textbook(cov, x, wrap(mpmath.cholesky), wrap(lambda a, b: a**-1 * b), mpmath.log)


def lapack(cov, x):
    solve = functools.partial(scipy.linalg.solve_triangular, lower=True)
    # NumPy's Cholesky would work in float64 whatever the dtype.
    return textbook(cov, x, functools.partial(scipy.linalg.cholesky, lower=True), solve, np.log)


@functools.cache
def problems(condition, dtype):
    """Return covariances with this condition number, a draw from each, and the exact answers."""
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(DRAWS, SIZE, SIZE)))[0]
    root = axes * np.geomspace(1, 1 / condition, SIZE) ** 0.5
    cov = (root @ root.mT).astype(dtype)
    cov, x = (cov + cov.mT) / 2, (root @ rng.normal(size=(DRAWS, SIZE, 1)))[..., 0].astype(dtype)
    return cov, x, _each(exact, cov, x)


def _each(function, cov, x):
    results = (function(*row) for row in zip(cov, x, strict=True))
    return [np.array(part, float) for part in zip(*results, strict=True)]


def _by_conditioning(cov, x, extra=()):
    g, observed = jc.Gaussian(0, cov), np.array([*range(OBSERVED), *extra])
    rest = jc.condition(g, observed, x[..., observed])
    return rest.mean, rest.variance, jc.log_density(jc.marginal(g, observed), x[..., observed])


def _singular(cov, x):
    """A constant coordinate forces the rank-revealing path, and changes no answer."""
    return _by_conditioning(np.pad(cov, (0, 1)), np.append(x, 0 * x[0]), [SIZE])


def _by_imputing(rows, cov, x):
    g, mask = jc.Gaussian(0, cov), np.arange(SIZE) < OBSERVED
    table = np.tile(np.where(mask, x, np.nan), (rows, 1))
    filled = jc.impute(g, table)
    return (
        filled.mean[0, OBSERVED:],
        filled.variance[0, OBSERVED:],
        jc.log_density(g, table, mask)[0],
    )


def _by_observing(cov, x):
    g, picks = jc.Gaussian(0, cov), np.eye(OBSERVED, SIZE, dtype=cov.dtype)
    rest = jc.observe(g, picks, x[:OBSERVED])
    return (
        rest.mean[OBSERVED:],
        rest.variance[OBSERVED:],
        jc.log_density(jc.affine(g, picks), x[:OBSERVED]),
    )


class Lookup(jc.kernels.Kernel):
    table: jax.Array

    def evaluate(self, x1, x2):
        return self.table[x1[0].astype(int), x2[0].astype(int)]


@jax.jit
def _by_process(cov, x):
    gp, X = jc.GP(Lookup(cov), 0), jnp.arange(SIZE, dtype=cov.dtype)
    rest = jc.predict(jc.posterior(gp, X[:OBSERVED], x[:OBSERVED]), X[OBSERVED:])
    score, _ = jax.value_and_grad(jc.log_marginal_likelihood)(gp, X[:OBSERVED], x[:OBSERVED])
    return rest.mean, rest.variance, score


PATHS = {
    "one matrix": functools.partial(_each, _by_conditioning),
    "a batch in vector lanes": _by_conditioning,
    "rank-revealing": functools.partial(_each, _singular),
    "masked, few rows": functools.partial(_each, functools.partial(_by_imputing, 1)),
    "masked, many rows": functools.partial(_each, functools.partial(_by_imputing, 2100)),
    "observe": functools.partial(_each, _by_observing),
    "Gaussian process": functools.partial(_each, _by_process),
}


def errors(path, condition, dtype):
    """Return the RMS errors of the mean, the variance and the density: ours, then LAPACK's."""
    cov, x, truth = problems(condition, dtype)

    def rms(results):
        return np.array(
            [
                np.sqrt(np.mean((np.asarray(a, float) - b) ** 2))
                for a, b in zip(results, truth, strict=True)
            ]
        )

    with jc.working_dtype(dtype):
        return rms(PATHS[path](cov, x)), rms(_each(lapack, cov, x))


def report(settings):
    conditions = CONDITIONS[settings.dtype]
    print(
        "| Error over LAPACK's, at condition number | "
        + " | ".join(f"{c:.0e}" for c in conditions)
        + " |"
    )
    print("|---|" + "--:|" * len(conditions))
    for path in PATHS:
        ratios = [np.max(np.divide(*errors(path, c, settings.dtype))) for c in conditions]
        flag = "" if all(ratio <= MAX_RATIO for ratio in ratios) else " FAILED"
        print(
            f"| {path} | " + " | ".join(f"{ratio:.1f}" for ratio in ratios) + f" |{flag}",
            flush=True,
        )
    means = [errors("one matrix", c, settings.dtype)[1][0] for c in conditions]
    print("| LAPACK's own error in the mean | " + " | ".join(f"{e:.0e}" for e in means) + " |\n")
