"""Sample a Gaussian process's hyperparameters with NUTS."""

import jax
import numpy as np
import numpyro
from numpyro.distributions import LogNormal
from numpyro.infer import MCMC, NUTS

import jaxcond as jc

jax.config.update("jax_enable_x64", True)


def model(X, y):
    lengthscale = numpyro.sample("lengthscale", LogNormal(0, 1))
    variance = numpyro.sample("variance", LogNormal(0, 1))
    noise = numpyro.sample("noise", LogNormal(-2, 2))
    gp = jc.GP(jc.kernels.Matern52(lengthscale, variance), noise)
    numpyro.factor("y", jc.log_marginal_likelihood(gp, X, y))


rng = np.random.default_rng(0)
X = rng.uniform(0, 10, 60)
y = np.sin(X) + 0.2 * rng.normal(size=60)

mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=500, progress_bar=False)
mcmc.run(jax.random.key(0), X, y)
mcmc.print_summary()
print(f"The noise's standard deviation is {np.median(mcmc.get_samples()['noise']) ** 0.5:.2f}")
