"""Gaussian-process regression."""

from typing import Any

import jax
import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted

from jaxcond.boundary.inputs import as_floats, read
from jaxcond.boundary.tables import check_same_rows
from jaxcond.fitting.process import fit
from jaxcond.fitting.result import Fit
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.gaussian.sampling import sample
from jaxcond.gp.likelihood import log_marginal_likelihood
from jaxcond.gp.means import Weighted
from jaxcond.gp.model import GP
from jaxcond.gp.posterior import Posterior, posterior
from jaxcond.gp.prediction import predict
from jaxcond.kernels import RBF
from jaxcond.sklearn.nested import WithModules
from jaxcond.sklearn.tables import validated


class GPRegressor(MultiOutputMixin, RegressorMixin, WithModules):
    """Gaussian-process regression. It needs no scaling of the inputs or the targets.

    Each column of `y` gets a model of its own, and the first three attributes are then lists. A
    search can set nested parameters, such as `kernel__lengthscale` or `kernel__parts__0__variance`.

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
        log_marginal_likelihood_: Of the model on the training data. It is NaN for unfitted
            noise-free points so close that they have no density.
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "GPRegressor":
        """Fit the model. A row's noise variance is the model's, divided by its weight."""
        check_same_rows(X=X, y=y, sample_weight=sample_weight)
        X, labels = validated(self, X)
        targets, weights = _targets(self, y), _weights(sample_weight, len(X))
        check_consistent_length(X, targets)
        kernel = RBF(np.ones(X.shape[1])) if self.kernel is None else self.kernel
        given = GP(kernel, self.noise, self.mean, self.solver, labels=labels)
        fits = [self._fit_column(given, X, column, weights) for column in targets.T]
        models, results, posteriors, scores = zip(*fits, strict=True)
        self.model_, self.posterior_ = _one_or_list(models), _one_or_list(posteriors)
        self.log_marginal_likelihood_ = float(sum(scores))
        if self.optimize:
            self.fit_ = _one_or_list(results)
        return self

    def _fit_column(
        self, gp: GP, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None
    ) -> tuple[GP, Fit | None, Posterior, float]:
        (gp, X, y), result = _weighted(gp, X, y, weights), None
        if self.optimize:
            result = fit(gp, X, y, steps=self.steps, fixed=self.fixed, starts=self.starts)
            gp = result.model
        post = posterior(gp, X, y)
        model = gp.replace(noise=gp.noise.variance) if isinstance(gp.noise, Weighted) else gp
        return model, result, post, float(result.log_likelihood) if result else _score(gp, X, y)

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, noisy: bool = False
    ) -> Any:
        """Return the mean, and on request the spread of the function, or if `noisy` of data."""
        if return_std and return_cov:
            raise ValueError("Ask for one of `return_std` and `return_cov`.")
        predictions = self._predictions(X, noisy)
        mean = self._joined([each.mean for each in predictions])
        if return_std:
            return mean, self._joined([np.sqrt(each.variance) for each in predictions])
        return (mean, self._joined([each.cov for each in predictions])) if return_cov else mean

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Return joint draws of the function, with an axis for the samples last."""
        seeds = check_random_state(random_state)
        draws = [
            sample(jax.random.key(seeds.randint(2**31)), each, n_samples)
            for each in self._predictions(X, noisy=False)
        ]
        return np.moveaxis(self._joined(draws), 0, -1)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², over the rows whose targets are not masked."""
        targets, weights = _targets(self, y), _weights(sample_weight, len(y))
        seen = ~np.isnan(targets).any(1) * (1 if weights is None else weights)
        return super().score(X, np.nan_to_num(targets), seen)

    def _predictions(self, X: Any, noisy: bool) -> list[Gaussian]:
        check_is_fitted(self)
        posteriors = self.posterior_ if isinstance(self.posterior_, list) else [self.posterior_]
        X, _ = validated(self, X, posteriors[0].gp.labels, reset=False)
        return [predict(post, X, noisy) for post in posteriors]

    def _joined(self, columns: list[Any]) -> np.ndarray:
        return np.stack(columns, -1) if len(columns) > 1 else np.array(columns[0])

    def _part(self, name: str) -> Any:
        return RBF() if name == "kernel" and self.kernel is None else super()._part(name)


def _score(gp: GP, X: np.ndarray, y: np.ndarray) -> float:
    """The posterior has accepted these data, so only a singular covariance can fail here."""
    try:
        return float(log_marginal_likelihood(gp, X, y))
    except ValueError:
        return np.nan


def _one_or_list(items: tuple[Any, ...]) -> Any:
    return list(items) if len(items) > 1 else items[0]


def _targets(estimator: GPRegressor, y: Any) -> np.ndarray:
    """Return a column for each output. As in scikit-learn NaN is refused, but `y` may be masked."""
    if y is None:
        raise ValueError("GPRegressor requires y to be passed, but the target y is None.")
    finite = "allow-nan" if np.ma.is_masked(y) else True
    options = {"dtype": np.float64, "ensure_2d": False, "ensure_all_finite": finite}
    targets = check_array(read(y, "y").values, estimator=estimator, input_name="y", **options)
    return targets.reshape(len(targets), -1)


def _weights(weights: Any, count: int) -> np.ndarray | None:
    if weights is None:
        return None
    weights = np.asarray(as_floats(weights, "sample_weight"), np.float64)
    if weights.shape not in ((), (count,)) or not np.all((weights >= 0) & (weights < np.inf)):
        raise ValueError(f"`sample_weight` must be {count} finite numbers that are not negative.")
    if not weights.any():
        raise ValueError("Every sample weight is zero.")
    return np.broadcast_to(weights, count)


def _weighted(
    gp: GP, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> tuple[GP, np.ndarray, np.ndarray]:
    """Return the problem with the weights in its noise, and without the rows that have none.

    If repeated inputs all have the same targets, they are copies, as after a bootstrap. Those would
    drive a fitted noise to zero, so they count as weight.
    """
    if gp.has_noise_per_point or not (callable(gp.noise) or gp.noise):  # no noise is fitted
        if weights is None:
            return gp, X, y
        noise = np.ravel(gp.noise) / np.where(weights > 0, weights, 1)
        return gp.replace(noise=noise) if noise.any() else gp, X, np.where(weights > 0, y, np.nan)
    counts = np.where(np.isnan(y), 0, 1 if weights is None else weights)
    rows, counts = np.column_stack([X, y])[counts > 0], counts[counts > 0]
    distinct, copies = np.unique(rows, axis=0, return_inverse=True)
    only_copies = np.diff(distinct[:, :-1], axis=0).any(1).all()
    if weights is None and (len(distinct) == len(rows) or not only_copies):
        return gp, X, y
    if only_copies:
        rows, counts = distinct, np.bincount(copies, counts)
    return gp.replace(noise=Weighted(gp.noise, counts)), rows[:, :-1], rows[:, -1]
