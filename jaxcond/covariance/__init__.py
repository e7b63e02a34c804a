"""The forms that a covariance takes, behind one interface."""

from jaxcond.covariance.cholesky import Cholesky
from jaxcond.covariance.dense import Covariance, Dense
from jaxcond.covariance.low_rank import LowRank
from jaxcond.covariance.precision import Precision

__all__ = ["Cholesky", "Covariance", "Dense", "LowRank", "Precision"]
