"""The other Gaussian-process libraries, each giving a value and its gradient in log-parameters.

The parameters are the logarithms of the lengthscales, the variance and the noise.
"""

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness import installed, jitted


def split(logs):
    values = jnp.exp(logs)
    return values[:-2], values[-2], values[-1]


def with_gradient(function, logs, *data):
    """Return a contender for `function(lengthscale, variance, noise, *data)`."""
    return jitted(
        jax.value_and_grad(lambda logs, *data: function(*split(logs), *data)), logs, *data
    )


def tinygp_likelihood(kind):
    import tinygp

    def likelihood(lengthscale, variance, noise, X, y):
        distance = tinygp.kernels.L2Distance()
        base = (
            tinygp.kernels.ExpSquared()
            if kind == "RBF"
            else tinygp.kernels.Matern52(distance=distance)
        )
        return tinygp.GaussianProcess(variance * base, X / lengthscale, diag=noise).log_probability(
            y
        )

    return likelihood


def gpjax_likelihood(kind, inducing=False):
    import gpjax

    def likelihood(lengthscale, variance, noise, X, y, points=None):
        kernel = getattr(gpjax.kernels, kind)(
            lengthscale=lengthscale, variance=variance, n_dims=X.shape[1]
        )
        prior = gpjax.gps.Prior(
            kernel=kernel, mean_function=gpjax.mean_functions.Zero(), jitter=0.0
        )
        model = prior * gpjax.likelihoods.Gaussian(obs_stddev=jnp.sqrt(noise))
        data = gpjax.Dataset(X, y[:, None])
        if not inducing:
            return gpjax.objectives.conjugate_mll(model, data)
        family = gpjax.variational_families.CollapsedVariationalGaussian(model, points)
        return gpjax.objectives.collapsed_elbo(family, data)

    return likelihood


def gpytorch_likelihood(kind, logs, X, y, points=None):
    """Return a call that gives the value and the gradient, by Cholesky's method."""
    import gpytorch
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    logs, X, y = (torch.tensor(np.array(x), device=device) for x in (logs, X, y))
    shape = {"ard_num_dims": X.shape[1]}
    base = (
        gpytorch.kernels.RBFKernel(**shape)
        if kind == "RBF"
        else gpytorch.kernels.MaternKernel(**shape)
    )
    exp = {"transform": torch.exp, "inv_transform": torch.log}
    base.register_constraint("raw_lengthscale", gpytorch.constraints.Positive(**exp))
    scaled = gpytorch.kernels.ScaleKernel(
        base, outputscale_constraint=gpytorch.constraints.Positive(**exp)
    )
    noise = gpytorch.likelihoods.GaussianLikelihood(
        noise_constraint=gpytorch.constraints.Positive(**exp)
    )

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(X, y, noise)
            self.kernel = scaled
            if points is not None:
                self.kernel = gpytorch.kernels.InducingPointKernel(
                    scaled, torch.tensor(np.array(points)), noise
                )

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(
                torch.zeros_like(x[:, 0]), self.kernel(x)
            )

    model = Model().to(device, X.dtype)
    raw = base.raw_lengthscale, scaled.raw_outputscale, noise.noise_covar.raw_noise
    for parameter, value in zip(raw, (logs[:-2], logs[-2], logs[-1]), strict=True):
        parameter.data[...] = value
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(noise, model)

    def call():
        model.zero_grad()
        with gpytorch.settings.max_cholesky_size(10**6):
            value = objective(model(X), y) * len(y)
            value.backward()
        return value.item(), torch.cat([parameter.grad.ravel() for parameter in raw]).cpu().numpy()

    call.model = model
    return call


def sklearn_likelihood(kind, logs, X, y):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    values = np.exp(np.asarray(logs, float))
    base = kernels.RBF(values[:-2]) if kind == "RBF" else kernels.Matern(values[:-2], nu=2.5)
    kernel = base * kernels.ConstantKernel(values[-2]) + kernels.WhiteKernel(values[-1])
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(
        np.asarray(X), np.asarray(y)
    )
    return lambda: model.log_marginal_likelihood(kernel.theta, eval_gradient=True)


def dense_peers(kind, logs, X, y):
    """Return the installed libraries' exact likelihoods."""
    peers = {}
    if installed("tinygp"):
        peers["tinygp"] = with_gradient(tinygp_likelihood(kind), logs, X, y)
    if installed("gpjax") and X.dtype == np.float64:
        peers["GPJax"] = with_gradient(gpjax_likelihood(kind), logs, X, y)
    if installed("gpytorch"):
        peers["GPyTorch"] = gpytorch_likelihood(kind, logs, X, y)
    if (
        installed("sklearn") and len(X) <= 1024
    ):  # beyond that it is far behind, and needs n² d numbers
        peers["scikit-learn"] = sklearn_likelihood(kind, logs, X, y)
    return peers
