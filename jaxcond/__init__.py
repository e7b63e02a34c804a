"""Fast, trustworthy conditioning of multivariate Gaussians in JAX."""

from jaxcond import kernels, solvers
from jaxcond.boundary.precision import working_dtype
from jaxcond.boundary.status import explain
from jaxcond.boundary.storage import load
from jaxcond.boundary.storage import restore as restore  # pickles name it here
from jaxcond.covariance import Cholesky, Covariance, LowRank, Precision
from jaxcond.fitting.gaussian import fit_gaussian
from jaxcond.fitting.process import fit
from jaxcond.fitting.result import Fit
from jaxcond.gaussian.blocks import Blocks, block_inverse, partition, schur_complement
from jaxcond.gaussian.conditioning import condition, impute, leave_one_out
from jaxcond.gaussian.density import entropy, kl_divergence, log_density, mutual_information
from jaxcond.gaussian.distribution import Gaussian, Marginals
from jaxcond.gaussian.linear import affine, observe
from jaxcond.gaussian.marginals import marginal
from jaxcond.gaussian.sampling import sample
from jaxcond.gp.likelihood import log_marginal_likelihood
from jaxcond.gp.means import PerOutput, Trend
from jaxcond.gp.model import GP, prepare
from jaxcond.gp.paths import sample_paths
from jaxcond.gp.posterior import Posterior, posterior, update
from jaxcond.gp.prediction import cross_validate, predict
from jaxcond.parameters import constrain, unconstrain

__all__ = [
    "GP",
    "Blocks",
    "Cholesky",
    "Covariance",
    "Fit",
    "Gaussian",
    "LowRank",
    "Marginals",
    "PerOutput",
    "Posterior",
    "Precision",
    "Trend",
    "affine",
    "block_inverse",
    "condition",
    "constrain",
    "cross_validate",
    "entropy",
    "explain",
    "fit",
    "fit_gaussian",
    "impute",
    "kernels",
    "kl_divergence",
    "leave_one_out",
    "load",
    "log_density",
    "log_marginal_likelihood",
    "marginal",
    "mutual_information",
    "observe",
    "partition",
    "posterior",
    "predict",
    "prepare",
    "sample",
    "sample_paths",
    "schur_complement",
    "solvers",
    "unconstrain",
    "update",
    "working_dtype",
]
