"""Estimators for scikit-learn. They compute in float64, whatever JAX's settings."""

from typing import Any

import jax
import numpy as np

from jaxcond.extras import needs_extra
from jaxcond.fitting.gaussian import fit_gaussian
from jaxcond.fitting.process import fit
from jaxcond.gaussian.conditioning import impute
from jaxcond.gaussian.density import sample
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.gp.likelihood import log_marginal_likelihood
from jaxcond.gp.model import GP
from jaxcond.gp.posterior import posterior
from jaxcond.gp.prediction import predicted
from jaxcond.inputs import as_floats, holds_dates
from jaxcond.kernels import RBF
from jaxcond.padding import padded
from jaxcond.precision import in_precision

with needs_extra("sklearn"):
    from sklearn.base import BaseEstimator, OneToOneFeatureMixin, RegressorMixin, TransformerMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data


def _validated(estimator: Any, X: Any, **options: Any) -> Any:
    """Dates become Unix seconds first, where scikit-learn would count in their dtype's unit."""
    if holds_dates(X):
        X = X.apply(as_floats, args=("X",)) if hasattr(X, "columns") else as_floats(X, "X")
    return validate_data(estimator, X, dtype=np.float64, **options)


class GPRegressor(RegressorMixin, BaseEstimator):
    """Gaussian-process regression. It needs no scaling of the inputs or the targets.

    Args:
        kernel: By default, `RBF` with a lengthscale for each column.
        noise: As for `GP`.
        mean: As for `GP`.
        solver: As for `GP`.
        optimize: Whether to fit the hyperparameters, or to keep the given ones.
        fixed: As for `fit`.
        starts: As for `fit`.
        steps: As for `fit`.

    Attributes:
        model_: The fitted `GP`.
        fit_: The `Fit`, if the hyperparameters were fitted.
        posterior_: The `Posterior`.
        log_marginal_likelihood_: Of the model on the training data.
    """

    def __init__(
        self,
        kernel: Any = None,
        noise: Any = 1.0,
        mean: Any = 0.0,
        solver: Any = None,
        optimize: bool = True,
        fixed: Any = (),
        starts: int | None = None,
        steps: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.noise = noise
        self.mean = mean
        self.solver = solver
        self.optimize = optimize
        self.fixed = fixed
        self.starts = starts
        self.steps = steps

    def fit(self, X: Any, y: Any) -> "GPRegressor":
        X, y = _validated(self, X, y=y, y_numeric=True)
        kernel = RBF(np.ones(X.shape[1])) if self.kernel is None else self.kernel
        self.model_ = GP(kernel, self.noise, self.mean, self.solver)
        if self.optimize:
            self.fit_ = fit(
                self.model_, X, y, steps=self.steps, fixed=self.fixed, starts=self.starts
            )
            self.model_, score = self.fit_.model, self.fit_.log_likelihood
        else:
            score = log_marginal_likelihood(self.model_, X, y)
        self.log_marginal_likelihood_ = float(score)
        self.posterior_ = posterior(self.model_, X, y)
        return self

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, noisy: bool = False
    ) -> Any:
        """Return the mean, and on request the spread of the function, or if `noisy` of data."""
        check_is_fitted(self)
        if return_std and return_cov:
            raise ValueError("Ask for one of `return_std` and `return_cov`.")
        X = _validated(self, X, reset=False)
        mean, covariance = predicted(self.posterior_, X, noisy, None)
        if return_std:
            return np.array(mean), np.sqrt(covariance.moments("variance")[0])
        return (np.array(mean), np.array(covariance.full())) if return_cov else np.array(mean)


class GaussianImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill each NaN from the other columns, under a Gaussian fitted by maximum likelihood.

    Args:
        rank: The number of factors, as for `fit_gaussian`. By default the covariance is full.
        sample_posterior: Fill with random draws, for multiple imputation, instead of means.
        random_state: The seed of those draws.

    Attributes:
        fit_: The `Fit`, whose `model` is the Gaussian.
    """

    def __init__(
        self, rank: int | None = None, sample_posterior: bool = False, random_state: Any = None
    ) -> None:
        self.rank = rank
        self.sample_posterior = sample_posterior
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> "GaussianImputer":
        table = _validated(self, X, ensure_all_finite="allow-nan")
        self.fit_ = fit_gaussian(X if hasattr(self, "feature_names_in_") else table, self.rank)
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = _validated(self, X, ensure_all_finite="allow-nan", reset=False, copy=True)
        rows = np.flatnonzero(np.isnan(X).any(1))
        if len(rows):
            gappy = X[rows]
            filled = in_precision(self._fill, self.fit_.model, gappy, like=gappy)
            X[rows] = np.where(np.isnan(gappy), filled, gappy)
        return X

    def _fill(self, model: Gaussian, rows: np.ndarray) -> np.ndarray:
        # A column that was constant in training says nothing, even if it varies now.
        result = impute(model, padded(np.where(np.asarray(model.variance) > 0, rows, np.nan), 32))
        if not self.sample_posterior:
            return np.asarray(result.mean)[: len(rows)]
        key = jax.random.key(check_random_state(self.random_state).randint(2**31))
        return np.asarray(sample(key, result))[: len(rows)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
