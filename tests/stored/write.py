"""What users stored with version 0.1.0, and what each thing answered then.

The archive and the answers were written at commit eb8d017, with JAX 0.9.2 and x64 off, by
`python -m tests.stored.write`. They are evidence of an old format: never write them again.
"""

import json
import pathlib
import pickle
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxcond as jc
from jaxcond import kernels, solvers
from jaxcond.sklearn import GaussianImputer, GPRegressor

FOLDER = pathlib.Path(__file__).parent
ARCHIVE = FOLDER / "0.1.0.zip"  # padding fills most of a posterior, and compresses well

COV = np.array([[2.1, 0.7, -0.4], [0.7, 1.3, 0.2], [-0.4, 0.2, 0.9]])
MEAN = np.array([0.1, -1.3, 2.7])
GAPPY = np.array([[0.3, np.nan, 2.0], [np.nan, np.nan, 3.1], [1.1, -0.7, 2.2]])
STEPS = np.arange(30)
TABLE = np.column_stack([np.sin(STEPS), np.sin(STEPS) + np.cos(2.3 * STEPS), np.cos(STEPS**2)])
TABLE[STEPS[::4], STEPS[::4] % 3] = np.nan
X = np.column_stack([np.sqrt(3 * STEPS[:12]), STEPS[:12] % 2])
Y = 4 + np.sin(X[:, 0]) + 0.2 * np.cos(7 * STEPS[:12])
NEW = np.array([[1.1, 0], [4.3, 1]])


def moments(g):
    return g.mean, g.variance


def gaussian(g):
    return *moments(g), g.cov, jc.log_density(g, g.mean + 0.25)


def model(gp):
    return [jc.log_marginal_likelihood(gp, X, Y)]


def posterior(post):
    return moments(jc.predict(post, NEW))


def growing_posterior(post):
    return *posterior(post), *posterior(jc.update(post, NEW[:1], [4.5])), *jc.cross_validate(post)


def fit(result):
    read = model if isinstance(result.model, jc.GP) else gaussian
    return result.log_likelihood, result.converged, result.history, *read(result.model)


def conditioned(scale, solver=None, mean=4.0):
    gp = jc.GP(kernels.Matern32(1.7, scale, dims=0), 0.1 * scale, mean, solver)
    return jc.posterior(gp, X, scale * Y)


def layer(scale):
    blank = eqx.nn.Linear(2, "scalar", key=jax.random.key(0))
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, 0.5 * scale), blank)


def every_kernel(s):
    smooth = kernels.RBF([2 * s, 3.0]) * kernels.Periodic(period=5 * s, dims=0)
    rough = kernels.Matern12(s) + kernels.Matern52(s) + kernels.Spherical(4 * s)
    others = kernels.RationalQuadratic(alpha=s) + kernels.DampedCosine(period=3 * s, dims=0)
    return smooth + rough + others + kernels.Linear(0.1 * s) + kernels.Brownian(s, dims=0) + s


# Each name has a function that builds the thing, and one that reads numbers from it. The files hold
# scale 1. Another scale gives the same layout with other numbers, as a template for Equinox.
CASES = {
    "dense": (lambda s: jc.Gaussian(s * MEAN, s * COV), gaussian),
    "float32": (lambda s: jc.Gaussian(jnp.float32(s * MEAN), jnp.float32(s * COV)), gaussian),
    "batch": (lambda s: jc.Gaussian(s * MEAN, np.stack([s * COV, 2 * s * COV])), gaussian),
    "shared": (lambda s: jc.Gaussian(np.stack([s * MEAN, -MEAN]), s * COV), gaussian),
    "cholesky": (lambda s: jc.Gaussian(MEAN, jc.Cholesky(np.tril(s * COV))), gaussian),
    "precision": (lambda s: jc.Gaussian(MEAN, jc.Precision(s * COV)), gaussian),
    "low_rank": (lambda s: jc.Gaussian(MEAN, jc.LowRank(s * COV[:, :1], 0.3 * s)), gaussian),
    "low_rank_batch": (
        lambda s: jc.Gaussian(MEAN, jc.LowRank(s * COV[:2, :, None], s * np.diag(COV))),
        gaussian,
    ),
    "imputed": (lambda s: jc.impute(jc.Gaussian(MEAN, s * COV), s * GAPPY), moments),
    "imputed_low_rank": (
        lambda s: jc.impute(jc.Gaussian(MEAN, jc.LowRank(s * COV[:, :1], 0.3)), s * GAPPY),
        moments,
    ),
    "marginals": (lambda s: jc.leave_one_out(jc.Gaussian(0, s * COV), s * MEAN), moments),
    "blocks": (lambda s: jc.partition(s * COV, [1]), lambda b: [b.oo, b.ou, b.uo, b.uu]),
    "kernels": (lambda s: jc.GP(every_kernel(s), 0.2 * s, jc.Trend(1)), model),
    "layer_mean": (lambda s: jc.GP(kernels.RBF(s), np.linspace(0.1, s, 12), layer(s)), model),
    "outputs": (
        lambda s: jc.GP(
            kernels.RBF(s, dims=0) * kernels.Coregional(2, [s, 2.0]),
            jc.PerOutput([0.1, 0.3 * s]),
            jc.PerOutput([4.0, 3 * s]),
        ),
        model,
    ),
    "prepared": (
        lambda s: jc.prepare(jc.GP(kernels.RBF(1.0, s), 0.1, solver=solvers.Vecchia(4)), X),
        model,
    ),
    "process_fit": (lambda s: jc.fit(jc.GP(kernels.RBF(dims=0)), X, s * Y, starts=1), fit),
    "table_fit": (lambda s: jc.fit_gaussian(s * TABLE), fit),
    "factor_fit": (lambda s: jc.fit_gaussian(s * TABLE, rank=1, steps=20), fit),
    "exact": (conditioned, growing_posterior),
    "kriging": (lambda s: conditioned(s, mean=jc.Trend(0)), posterior),
    "updated": (lambda s: jc.update(conditioned(s), NEW[1:], [3 * s]), growing_posterior),
    "state_space": (lambda s: conditioned(s, solvers.StateSpace()), posterior),
    "vecchia": (lambda s: conditioned(s, solvers.Vecchia(12)), posterior),
    "inducing": (lambda s: conditioned(s, solvers.Inducing(X[::3])), posterior),
    "prediction": (lambda s: jc.predict(conditioned(s), NEW, noisy=True), gaussian),
    "paths": (
        lambda s: jc.sample_paths(jax.random.key(int(s)), conditioned(s), 2, features=8),
        lambda paths: [paths(NEW)],
    ),
    "regressor": (
        lambda s: GPRegressor(kernels.RBF(dims=0), starts=1).fit(X, s * Y),
        lambda m: [*m.predict(NEW, return_std=True), m.log_marginal_likelihood_],
    ),
    "imputer": (lambda s: GaussianImputer().fit(s * TABLE), lambda m: [m.transform(GAPPY)]),
}


def write(archive):
    answers = {}
    for name, (build, read) in CASES.items():
        thing = build(1.0)
        archive.writestr(f"{name}.pkl", pickle.dumps(thing))
        if not isinstance(thing, GPRegressor | GaussianImputer):
            with archive.open(f"{name}.eqx", "w") as file:
                eqx.tree_serialise_leaves(file, thing)
        answers[name] = [np.asarray(value, float).tolist() for value in read(thing)]
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in answers.items()]
    (FOLDER / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        write(archive)
