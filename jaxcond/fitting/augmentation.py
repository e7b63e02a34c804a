"""Draw a Gaussian from its posterior given a standardised table with gaps, by Gibbs sampling.

A step draws what is hidden given the parameters, and then the parameters given that.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from jaxcond.boundary import storable
from jaxcond.covariance import LowRank
from jaxcond.fitting.em import variance_floor
from jaxcond.fitting.imputation import Values, filled
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.linalg.tolerances import least_fitted_share

# The correlation allowed between one imputation and the next. Over m of them, it lowers the
# variance between imputations by 2/m times as much.
MAX_CORRELATION = 0.1
MAX_THINNING = 50
# The factors are hidden even in a complete row, and with them about this share of its information.
HIDDEN_BY_FACTORS = 0.5
# A variance keeps this share of its rows as degrees of freedom, so that the chain cannot diverge.
LEAST_FREEDOM = 0.25


@storable
class DenseSampler(NamedTuple):
    """Monotone data augmentation, under an inverse Wishart prior.

    The columns are in falling order of their counts, and each is regressed on those before it. Gaps
    after a row's last value then need no filling, so a column that is mostly missing costs nothing.

    Attributes:
        values: The rows, in falling order of their last value's column.
        reach: For each column, how many rows have a value in it or in a later one.
        freedom: The degrees of freedom of each regression's variance.
        thinning: The steps from one imputation to the next.
    """

    values: Values
    prior_rows: float
    reach: np.ndarray
    freedom: np.ndarray
    thinning: int

    @staticmethod
    def of(values: Values, correlation: np.ndarray, prior_rows: float) -> "DenseSampler":
        """`correlation` is the fitted one with its shrinkage taken out."""
        seen, columns = ~np.isnan(values), np.arange(values.shape[1])
        last, counts = (seen * columns).max(1), seen.sum(0)
        reach = np.sum(last[:, None] >= columns, 0)
        pairs = seen.T.astype(float) @ seen
        known = (pairs + prior_rows) / (np.minimum.outer(reach, reach) + prior_rows)
        # A gap is predicted from the values in its row, and is one of several that are drawn.
        other_gaps = np.sum(1 - seen.mean(0)) - (1 - seen.mean(0))
        freedom = _calibrated_freedom(correlation, counts, prior_rows) + 2 * other_gaps
        freedom = np.maximum(freedom - columns[::-1], LEAST_FREEDOM * (counts + prior_rows))
        values, thinning = values[np.argsort(-last, kind="stable")], _thinning(1 - known.min())
        return DenseSampler(values, prior_rows, reach, freedom + reach - counts, thinning)

    def step(self, model: Gaussian, rng: np.random.Generator) -> Gaussian:
        rows, size = self.values.shape
        monotone = np.sum(~np.isnan(self.values)) == self.reach.sum()
        values = np.nan_to_num(self.values) if monotone else filled(model, self.values, rng)
        design = np.column_stack([np.ones(rows), values])
        # Bartlett's decomposition. Row j of `whitening` turns [1, x] into column j's residual.
        bartlett = np.tril(rng.normal(size=(size, size + 1)))
        bartlett[:, 1:] += np.diag(np.sqrt(rng.chisquare(self.freedom)))
        whitening, used = np.zeros_like(bartlett), 0
        gram = np.diag(np.append(0, np.full(size, self.prior_rows)))
        for reach in np.unique(self.reach):
            block, columns = design[used:reach], np.flatnonzero(self.reach == reach)
            gram, used, width = gram + block.T @ block, reach, columns[-1] + 2
            floor = reach * variance_floor(size, float) * np.eye(width)
            root = np.linalg.cholesky(gram[:width, :width] + floor)
            draws = solve_triangular(root, bartlett[columns, :width].T, trans="T", lower=True)
            whitening[columns, :width] = draws.T
        root = solve_triangular(whitening[:, 1:], np.eye(size), lower=True)
        return Gaussian(-root @ whitening[:, 0], root @ root.T)


@storable
class FactorSampler(NamedTuple):
    """Draws each row's factors, and regresses each column's own values on them."""

    values: Values
    prior_rows: float

    @property
    def thinning(self) -> int:
        seen = 1 - np.isnan(self.values).mean(0).max()
        return _thinning(1 - (1 - HIDDEN_BY_FACTORS) * seen**2)  # a covariance needs two values

    def step(self, model: Gaussian, rng: np.random.Generator) -> Gaussian:
        assert isinstance(model.structure, LowRank)
        seen, values = (~np.isnan(self.values)).astype(float), np.nan_to_num(self.values)
        factor, noise = np.asarray(model.structure.factor), np.asarray(model.structure.diagonal)
        rank, weighted = factor.shape[1], factor / noise[:, None]
        precision = np.eye(rank) + _masked_grams(seen, weighted, factor)
        scores = _draw(precision, seen * (values - np.asarray(model.mean)) @ weighted, 1, rng)
        design = np.column_stack([np.ones(len(scores)), _recentred(scores, rng)])

        # The imagined rows enter through their expected sums.
        spread = np.linalg.inv(np.eye(rank) + weighted.T @ factor)
        gain = np.pad(weighted @ spread, [(0, 0), (1, 0)])
        prior = self.prior_rows * (np.pad(spread, (1, 0)) + gain.T @ gain)
        grams = _masked_grams(seen.T, design, design) + prior
        crosses = values.T @ design + self.prior_rows * gain
        explained = np.sum(crosses * np.linalg.solve(grams, crosses[..., None])[..., 0], 1)
        squares = np.sum(values**2, 0) + self.prior_rows - explained
        # One degree less makes the prior flat in the deviation. Else the chain could stick at zero.
        evidence = seen.sum(0) + self.prior_rows
        freedom = np.maximum(evidence - rank - 2, LEAST_FREEDOM * evidence)
        noise = np.maximum(squares / rng.chisquare(freedom), least_fitted_share(float))
        slopes = _draw(grams, crosses, np.sqrt(noise)[:, None], rng)
        return Gaussian(slopes[:, 0], LowRank(slopes[:, 1:], noise))


def _thinning(hidden: float) -> int:
    """Return the steps between imputations, if this share of the information is hidden.

    Each step keeps that share of the chain's memory, and the imputation itself is one more.
    """
    if hidden <= MAX_CORRELATION:
        return 1
    slowest = MAX_CORRELATION ** (1 / (MAX_THINNING + 1))
    return max(1, round(math.log(MAX_CORRELATION, min(hidden, slowest))) - 1)


def _calibrated_freedom(
    correlation: np.ndarray, counts: np.ndarray, prior_rows: float
) -> np.ndarray:
    """Return the degrees of freedom for each column's variance, given all the others.

    They make the spread of the draws equal the error that generalised cross-validation expects of
    the ridge regression. Without shrinkage they are least squares' own: values less coefficients.
    """
    strengths, axes = np.linalg.eigh(correlation)
    information = counts[:, None] * np.maximum(strengths, variance_floor(len(counts), float))
    inverse = 1 / (information + prior_rows)
    learnt, weights = information * inverse, axes**2 * inverse
    # The share of the penalised sum of squares that is the data's own residual.
    residual_share = np.sum(weights * learnt, 1) / weights.sum(1)
    return (counts - learnt.sum(1)) / residual_share


def _recentred(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the factors' own mean and covariance, and standardise by them.

    The data pin the factors down, so that these would otherwise barely move from step to step.
    """
    rows, rank = scores.shape
    if rows <= rank + 1:
        return scores
    fresh, centred = rng.normal(size=(rows, rank)), scores - scores.mean(0)
    old, new = (np.linalg.cholesky(x.T @ x) for x in (centred, fresh - fresh.mean(0)))
    return fresh.mean(0) + centred @ np.linalg.solve(old.T, new.T)


def _masked_grams(masks: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return leftᵀ diag(mask) right for each mask."""
    return np.tensordot(masks, left[:, :, None] * right[:, None, :], 1)


def _draw(
    precision: np.ndarray, pull: np.ndarray, scale: np.ndarray | float, rng: np.random.Generator
) -> np.ndarray:
    """Draw from N(P⁻¹ pull, scale² P⁻¹) for each precision P."""
    noise = np.einsum("nij,nj->ni", np.linalg.cholesky(precision), rng.normal(size=pull.shape))
    return np.linalg.solve(precision, (pull + scale * noise)[..., None])[..., 0]
