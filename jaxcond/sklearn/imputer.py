"""Imputation."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxcond.fitting.gaussian import fit_table
from jaxcond.fitting.imputation import filled
from jaxcond.fitting.posterior import TableChain
from jaxcond.fitting.shrinkage import Shrinkage
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.sklearn.tables import validated


class GaussianImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill each NaN from the other columns, under a Gaussian from `fit_gaussian`.

    Args:
        rank: The number of factors, as for `fit_gaussian`. By default the covariance is full.
        sample_posterior: Fill with random draws, for multiple imputation, instead of means. Each
            `transform` draws the Gaussian anew too, so the estimator keeps its training table.
        random_state: The seed of the sequence of draws, which `fit` restarts.
        shrinkage: As for `fit_gaussian`. With "auto", any table can be fitted, and the draws keep
            only the shrinkage that a lack of rows calls for, since more would bias an analysis.
        keep_empty_features: Fill a column that had no value in training with 0, or else drop it.
        add_indicator: Append a column of 1 for a gap and 0 for a value, for each column that had
            gaps in training.

    Attributes:
        fit_: The `Fit`, whose `model` is the Gaussian.
        shrinkage_: The shrinkage that it used.
    """

    def __init__(
        self,
        rank: int | None = None,
        sample_posterior: bool = False,
        random_state: Any = None,
        shrinkage: Shrinkage = "auto",
        keep_empty_features: bool = True,
        add_indicator: bool = False,
    ) -> None:
        self.rank = rank
        self.sample_posterior = sample_posterior
        self.random_state = random_state
        self.shrinkage = shrinkage
        self.keep_empty_features = keep_empty_features
        self.add_indicator = add_indicator

    def fit(self, X: Any, y: Any = None) -> "GaussianImputer":
        table, labels = validated(self, X, ensure_all_finite="allow-nan")
        gaps = np.isnan(table)
        empty = gaps.all(0)
        table = np.where(empty, 0, table) if empty.any() else table
        fitted = fit_table(table, labels, self.rank, self.shrinkage)
        self.fit_, self.shrinkage_ = fitted.fit, float(fitted.shrinkage)
        self._kept = np.flatnonzero(~empty | self.keep_empty_features)
        self._indicated = np.flatnonzero(gaps.any(0) & self.add_indicator)
        self._draws: dict[str, Any] = {}  # all that `transform` changes
        if self.sample_posterior:
            auto = self.shrinkage == "auto"
            self._draws["chain"] = TableChain.start(table, fitted, auto, self._rng())
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X, _ = validated(
            self, X, self.fit_.model.labels, ensure_all_finite="allow-nan", reset=False
        )
        if self.sample_posterior:
            complete = filled(self._next_model(), X, self._rng())
        else:
            complete = filled(self.fit_.model, X)
        return np.hstack([complete.take(self._kept, 1), np.isnan(X[:, self._indicated])])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        names = super().get_feature_names_out(input_features)
        indicators = [f"missingindicator_{name}" for name in names[self._indicated]]
        return np.array([*names[self._kept], *indicators], object)

    def _rng(self) -> np.random.Generator:
        if "rng" not in self._draws:
            seed = check_random_state(self.random_state).randint(2**31)
            self._draws["rng"] = np.random.default_rng(seed)
        return self._draws["rng"]

    def _next_model(self) -> Gaussian:
        if "chain" not in self._draws:
            warnings.warn(
                "This imputer did not keep its training table, so its draws leave out the "
                "uncertainty of the fit. Fit it again, with `sample_posterior=True`.",
                stacklevel=2,
            )
            return self.fit_.model
        self._draws["chain"] = self._draws["chain"].advanced(self._rng())
        return self._draws["chain"].model(self._rng())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Open a pickle from before `shrinkage`, with the settings that do what it did."""
        if "shrinkage" not in state:
            state = state | {"shrinkage": 0, "keep_empty_features": True, "add_indicator": False}
            if "fit_" in state:
                columns = np.arange(state["n_features_in_"])
                state |= {"shrinkage_": 0.0, "_kept": columns, "_indicated": columns[:0]}
                state["_draws"] = {}
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.non_deterministic = bool(self.sample_posterior)
        return tags
