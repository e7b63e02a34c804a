"""Exact Gaussian processes: the likelihood, whole fits, prediction and updates."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxcond as jc
from bench import peers, plain
from bench.harness import compare, installed, jitted, read_data


def smooth_data(rows, columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    return X, np.sin(X[:, :3].sum(1)) + 0.3 * rng.normal(size=rows)


def likelihood(settings):
    cases = [("RBF", n) for n in (256, 500, 1024, 2000, 4096)] + [("Matern52", 1024)]
    large = [("RBF", 2000), ("RBF", 10_000)]
    for kind, rows in settings.pick(cpu=cases, small=[("RBF", 100)], accelerator=large):

        def ours(lengthscale, variance, noise, X, y, kind=kind):
            gp = jc.GP(getattr(jc.kernels, kind)(lengthscale, variance), noise)
            return jc.log_marginal_likelihood(gp, X, y)

        args = settings.put(np.log([*np.linspace(1, 3, 8), 1.3, 0.1]), *smooth_data(rows, 8))
        others = peers.dense_peers(kind, *args)
        if kind == "RBF":
            others["plain JAX"] = peers.with_gradient(plain.gp_likelihood, *args)
        name = f"likelihood and gradient, {kind}, n={rows:,}"
        compare(name, peers.with_gradient(ours, *args), others, settings.tolerance)


def scikit_learn_fit(X, y):
    """Return the likelihood, in raw units, of one start on standardised data."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(X.shape[1])) + kernels.WhiteKernel()
    with warnings.catch_warnings(action="ignore"):
        model = GaussianProcessRegressor(kernel, normalize_y=True).fit(
            (X - X.mean(0)) / X.std(0), y
        )
    return model.log_marginal_likelihood_value_ - len(y) * np.log(y.std())


def fit(settings):
    for name, rows in settings.pick(
        cpu=[("concrete", 1030), ("power", 3000)], small=[("concrete", 60)]
    ):
        table = read_data(f"uci_{name}.csv")
        if table is None or not installed("sklearn"):
            continue
        X, y = np.hsplit(table.to_numpy()[:rows], [-1])
        gp = jc.GP(jc.kernels.RBF(np.ones(X.shape[1])))
        compare(
            f"default fit, {name}, n={rows:,}",
            lambda gp=gp, X=X, y=y: jc.fit(gp, X, y, progress=False).log_likelihood,
            {"scikit-learn": lambda X=X, y=y: scikit_learn_fit(X, y[:, 0])},
            describe="{:.2f}".format,
            rounds=2,
        )


def many_fits(settings):
    if not installed("sklearn"):
        return
    rng, count = np.random.default_rng(0), settings.pick(cpu=1000, small=8)
    X = rng.uniform(0, 10, (count, 50, 1))
    y = np.sin(X[..., 0] * rng.uniform(0.5, 2, (count, 1))) + 0.2 * rng.normal(size=(count, 50))
    ours = jax.vmap(lambda X, y: jc.fit(jc.GP(jc.kernels.RBF()), X, y, starts=1).log_likelihood)
    compare(
        f"{count:,} fits of 50 points",
        jitted(ours, *settings.put(X, y)),
        {"scikit-learn": lambda: [scikit_learn_fit(*series) for series in zip(X, y, strict=True)]},
        describe=lambda scores: f"mean score {np.mean(scores):.3f}",
        rounds=2,
    )


def predict(settings):
    rows, count = settings.pick(cpu=(2000, 100_000), small=(100, 500))
    X, y, X_new = settings.put(*smooth_data(rows, 4), smooth_data(count, 4)[0] + 0.1)
    gp = jc.GP(jc.kernels.RBF(1.5), 0.1)

    def ours():
        result = jc.predict(jc.posterior(gp, X, y), X_new)
        return result.mean, result.variance

    def by_formula(X, y, X_new):
        lower = jnp.linalg.cholesky(plain.rbf(1.5, 1, X, X) + 0.1 * jnp.eye(rows, dtype=X.dtype))
        whitened = plain.solve_triangular(lower, plain.rbf(1.5, 1, X, X_new), lower=True)
        return plain.solve_triangular(lower, y, lower=True) @ whitened, 1 - jnp.sum(whitened**2, 0)

    def by_scikit_learn():
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        model = GaussianProcessRegressor(kernels.RBF(1.5), alpha=0.1, optimizer=None).fit(X, y)
        mean, deviation = model.predict(np.asarray(X_new), return_std=True)
        return mean, deviation**2

    others = {"plain JAX": jitted(by_formula, X, y, X_new)}
    others |= {"scikit-learn": by_scikit_learn} if installed("sklearn") else {}
    compare(f"predict {count:,} points from n={rows:,}", ours, others, settings.tolerance, rounds=3)


def update(settings):
    rows = settings.pick(cpu=2000, small=100)
    X, y = (x.astype(settings.dtype) for x in smooth_data(rows + 2, 4))
    gp = jc.GP(jc.kernels.RBF(1.5), 0.1)
    post = jc.posterior(gp, X[:rows], y[:rows])
    later = jc.update(post, X[-2], y[-2])
    anew = {"a new posterior": lambda: jc.predict(jc.posterior(gp, X, y), X[:1]).mean}
    for name, call in {
        "first": lambda: jc.predict(jc.update(post, X[-2:], y[-2:]), X[:1]).mean,
        "later": lambda: jc.predict(jc.update(later, X[-1], y[-1]), X[:1]).mean,
    }.items():
        compare(f"{name} update, n={rows:,}", call, anew, settings.tolerance)


def estimator(settings):
    if not installed("sklearn"):
        return
    from jaxcond.sklearn import GPRegressor

    tables = [smooth_data(rows, 3) for rows in range(70, settings.pick(cpu=190, small=90), 10)]
    compare(
        f"GPRegressor on {len(tables)} small tables",
        lambda: [GPRegressor().fit(*table).log_marginal_likelihood_ for table in tables],
        {"scikit-learn, one start": lambda: [scikit_learn_fit(*table) for table in tables]},
        describe=lambda scores: f"mean score {np.mean(scores):.2f}",
        rounds=3,
    )


JOBS = [likelihood, fit, many_fits, predict, update, estimator]
