"""The solvers for large data: state space, Vecchia and inducing points."""

import resource
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxcond as jc
from bench import peers, plain
from bench.harness import Contender, compare, installed, jitted, read_data
from bench.processes import smooth_data
from jaxcond import kernels, solvers


def _celerite(lengthscale, variance, noise, t, y):
    import celerite2.jax

    term = celerite2.jax.terms.Matern32Term(sigma=jnp.sqrt(variance), rho=lengthscale[0], eps=1e-5)
    process = celerite2.jax.GaussianProcess(term)
    process.compute(t, diag=noise + 0 * t, check_sorted=False)
    return process.log_likelihood(y)


def _tinygp(lengthscale, variance, noise, t, y):
    import tinygp

    kernel = tinygp.kernels.quasisep.Matern32(lengthscale[0], jnp.sqrt(variance))
    return tinygp.GaussianProcess(kernel, t, diag=noise, assume_sorted=True).log_probability(y)


def series(settings):
    def ours(lengthscale, variance, noise, t, y):
        return jc.log_marginal_likelihood(
            jc.GP(kernels.Matern32(lengthscale, variance), noise), t, y
        )

    rng, others = np.random.default_rng(0), {"sequential scan": plain.matern32_by_scan}
    if settings.scale == "cpu":
        others |= {"tinygp": _tinygp} if installed("tinygp") else {}
        others |= (
            {"celerite2": _celerite}
            if installed("celerite2") and settings.dtype == np.float64
            else {}
        )
    for rows in settings.pick(
        cpu=[10_000, 100_000, 1_000_000], small=[2000], accelerator=[100_000]
    ):
        t = np.cumsum(rng.uniform(0.5, 1.5, rows)) - rows / 2
        args = settings.put(np.log([20, 1.3, 0.1]), t, np.sin(t / 20) + 0.3 * rng.normal(size=rows))
        contenders = {
            name: peers.with_gradient(function, *args) for name, function in others.items()
        }
        name = f"Matérn-3/2 likelihood and gradient, n={rows:,}"
        compare(
            name, peers.with_gradient(ours, *args), contenders, 10 * settings.tolerance, rounds=5
        )


def _satellite():
    table = read_data("heaton_satellite.csv.gz")
    if table is None:
        return None
    train = table[table["MaskTemp"].notna()]
    test = table[table["MaskTemp"].isna() & table["TrueTemp"].notna()]
    X, X_test = (part[["Lon", "Lat"]].to_numpy() for part in (train, test))

    def run(gp):
        fit = jc.fit(gp, X, train["MaskTemp"], progress=False)
        result = jc.predict(jc.posterior(fit.model, X, train["MaskTemp"]), X_test, noisy=True)
        return fit.log_likelihood, result.mean, result.variance

    def describe(result):
        errors = np.asarray(result[1]) - test["TrueTemp"].to_numpy()
        cover = np.mean(errors**2 < 1.96**2 * np.asarray(result[2]))
        return f"score {result[0]:.1f}, RMSE {np.sqrt(np.mean(errors**2)):.3f}, cover {cover:.3f}"

    return X, train["MaskTemp"].to_numpy(), X_test, run, describe


def satellite(settings):
    if settings.scale != "cpu" or not installed("gpboost") or (data := _satellite()) is None:
        return
    import gpboost

    X, y, X_test, run, describe = data

    def theirs():
        model = gpboost.GPModel(
            gp_coords=X, cov_function="exponential", gp_approx="vecchia", num_neighbors=30
        )
        model.fit(y, np.column_stack([np.ones(len(X)), X]))
        basis = np.column_stack([np.ones(len(X_test)), X_test])
        result = model.predict(gp_coords_pred=X_test, X_pred=basis, predict_var=True)
        return -model.get_current_neg_log_likelihood(), result["mu"], result["var"]

    gp = jc.GP(kernels.Matern12(), mean=jc.Trend(1), solver=solvers.Vecchia(30))
    compare(
        "satellite temperatures", lambda: run(gp), {"GPBoost": theirs}, describe=describe, rounds=1
    )


def satellite_two_scales(settings):
    """A richer kernel. Its training score, against the plain one's, decides between them."""
    if settings.scale != "cpu" or (data := _satellite()) is None:
        return
    *_, run, describe = data
    kernel = kernels.Matern32([1, 1]) + kernels.Matern12([1, 1])
    gp = jc.GP(kernel, mean=jc.Trend(1), solver=solvers.Vecchia(30))
    print(f"Matern32 + Matern12, a lengthscale a column: {describe(run(gp))}", flush=True)


def _kin40k():
    table = read_data("uci_kin40k.csv")
    if table is None:
        return None
    parts = (table[mask].to_numpy() for mask in (table["fold"] != 0, table["fold"] == 0))
    return [x for part in parts for x in (part[:, :8], part[:, 8])]


def inducing(settings):
    if (data := _kin40k()) is None:
        return
    rows, count = settings.pick(cpu=(None, 512), small=(500, 16))
    args = settings.put(
        np.log([*np.linspace(1, 2, 8), 1.3, 0.1]), data[0][:count], data[0][:rows], data[1][:rows]
    )

    def step(bound):
        def function(logs, points, X, y):
            return bound(*peers.split(logs), X, y, points)

        def with_points(*args):
            value, (by_logs, by_points) = jax.value_and_grad(function, (0, 1))(*args)
            return value, by_logs + 1e-300 * by_points.sum()  # keeps the points' gradient computed

        return jitted(with_points, *args)

    def ours(lengthscale, variance, noise, X, y, points):
        gp = jc.GP(kernels.RBF(lengthscale, variance), noise, solver=solvers.Inducing(points))
        return jc.log_marginal_likelihood(gp, X, y)

    others = {"GPJax": step(peers.gpjax_likelihood("RBF", True))} if installed("gpjax") else {}
    if installed("gpytorch"):
        others["GPyTorch"] = peers.gpytorch_likelihood("RBF", args[0], *args[2:], args[1])
    if others:
        compare(f"kin40k bound and gradient, {count} points", step(ours), others, 1e-3, rounds=3)


def inducing_fit(settings):
    """The test error after the same number of steps, from each side's own defaults."""
    if not installed("gpytorch") or (data := _kin40k()) is None:
        return
    import torch

    (rows, count, steps), (X, y, X_test, y_test) = (
        settings.pick(cpu=(None, 512, 50), small=(500, 16, 5)),
        data,
    )
    X, y = X[:rows], y[:rows]

    def ours():
        gp = jc.GP(kernels.RBF(np.ones(8)), solver=solvers.Inducing(count))
        model = jc.fit(gp, X, y, steps=steps, progress=False).model
        return jc.predict(jc.posterior(model, X, y), X_test).mean

    def theirs():
        call = peers.gpytorch_likelihood("RBF", np.zeros(10), X, y, X[:count])
        optimizer = torch.optim.Adam(call.model.parameters(), 0.1, maximize=True)
        for _ in range(steps):
            call()
            optimizer.step()
        with torch.no_grad():
            return call.model.eval()(torch.tensor(X_test)).mean.numpy()

    for name, run in ("jaxcond", ours), ("GPyTorch with Adam", theirs):
        start = time.perf_counter()
        error = np.sqrt(np.mean((np.asarray(run()) - y_test) ** 2))
        print(
            f"kin40k, {steps} steps, {name}: RMSE {error:.4f} in "
            f"{time.perf_counter() - start:.0f} s",
            flush=True,
        )


def million(settings):
    """Run this job alone: it reports the process's peak memory."""
    for solver, columns in (
        (solvers.StateSpace(), 1),
        (solvers.Inducing(), 2),
        (solvers.Vecchia(), 2),
    ):
        for rows in settings.pick(cpu=[100_000, 1_000_000], small=[600]):
            X, y = settings.put(*smooth_data(rows, columns))
            start = time.perf_counter()
            gp = jc.prepare(jc.GP(kernels.Matern32(), 0.1, solver=solver), X)
            seconds = [time.perf_counter() - start]
            for call in (
                jitted(jax.grad(_score), gp.kernel, gp.solver, X, y),
                _prediction(gp, X, y),
            ):
                call.run()
                seconds.append(call.run()[1])
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            stages = "prepare", "gradient", "posterior and n/10 predictions"
            times = ", ".join(f"{a} {b:.2f} s" for a, b in zip(stages, seconds, strict=True))
            print(
                f"{type(solver).__name__}, n={rows:,}: {times}; peak so far {peak:.1f} GiB",
                flush=True,
            )


def _score(kernel, solver, X, y):
    return jc.log_marginal_likelihood(jc.GP(kernel, 0.1, solver=solver), X, y)


def _prediction(gp, X, y):
    return Contender(lambda: jc.predict(jc.posterior(gp, X, y), X[::10] + 0.01).variance)


JOBS = [series, satellite, satellite_two_scales, inducing, inducing_fit, million]
