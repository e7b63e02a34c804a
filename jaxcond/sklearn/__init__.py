"""Estimators for scikit-learn. They compute in float64, whatever JAX's settings."""

from jaxcond.extras import needs_extra

with needs_extra("sklearn"):
    from jaxcond.sklearn.imputer import GaussianImputer
    from jaxcond.sklearn.regressor import GPRegressor

__all__ = ["GPRegressor", "GaussianImputer"]

GPRegressor.__module__ = GaussianImputer.__module__ = __name__  # pickles hold public names only
