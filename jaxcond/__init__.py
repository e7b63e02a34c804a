"""Fast, trustworthy conditioning of multivariate Gaussians in JAX."""

from jaxcond.covariance import Cholesky, LowRank, Precision
from jaxcond.gaussian.blocks import Blocks, block_inverse, partition, schur_complement
from jaxcond.gaussian.conditioning import condition, impute, leave_one_out, marginal
from jaxcond.gaussian.density import entropy, kl_divergence, log_density, mutual_information, sample
from jaxcond.gaussian.distribution import Gaussian, Marginals
from jaxcond.gaussian.linear import affine, observe
