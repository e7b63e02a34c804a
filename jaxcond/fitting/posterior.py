"""Gaussians that carry the uncertainty of a table's fit, for multiple imputation."""

from typing import NamedTuple

import numpy as np

from jaxcond.boundary import storable
from jaxcond.covariance import LowRank
from jaxcond.fitting.augmentation import DenseSampler, FactorSampler
from jaxcond.fitting.gaussian import TableFit
from jaxcond.fitting.imputation import Values
from jaxcond.gaussian.distribution import Gaussian

# The chain starts at the optimum, and first runs for as long as this many imputations would.
BURN_IN = 2


@storable
class TableChain(NamedTuple):
    """A Markov chain over the Gaussians that might have made a table.

    Attributes:
        sampler: Takes the steps, unless no column is linked.
        state: The last draw for the linked columns, standardised.
        linked: Their positions in the table, in the sampler's order.
        counts, centre, scale: Of all the columns, as in `Table`.
    """

    sampler: DenseSampler | FactorSampler | None
    state: Gaussian | None
    linked: np.ndarray
    counts: np.ndarray
    centre: np.ndarray
    scale: np.ndarray

    @staticmethod
    def start(
        values: Values, fitted: TableFit, least_shrinkage: bool, rng: np.random.Generator
    ) -> "TableChain":
        """Return a chain that has forgotten its start.

        The shrinkage that predicts best also pulls weak correlations to zero, which would bias an
        analysis of the imputed tables. `least_shrinkage` keeps only what a lack of rows calls for.
        """
        counts, linked = np.sum(~np.isnan(values), 0), np.flatnonzero(fitted.linked)
        linked = linked[np.argsort(-counts[linked], kind="stable")]
        chain = TableChain(None, None, linked, counts, fitted.centre, fitted.scale)
        if not len(linked):
            return chain
        centre, scale, model = fitted.centre[linked], fitted.scale[linked], fitted.fit.model
        values = (values[:, linked] - centre) / scale
        values, mean = values[~np.isnan(values).all(1)], (model.mean[linked] - centre) / scale
        form, prior_rows = model.structure, float(fitted.prior_rows)
        predictors = form.factor.shape[1] + 1 if isinstance(form, LowRank) else len(linked)
        if least_shrinkage:
            prior_rows = min(prior_rows, predictors**2 / counts[linked].min())
        if isinstance(form, LowRank):
            cov = LowRank(form.factor[linked] / scale[:, None], form.diagonal[linked] / scale**2)
            chain = chain._replace(sampler=FactorSampler(values, prior_rows))
        else:
            cov = model.cov[np.ix_(linked, linked)] / np.outer(scale, scale)
            unshrunk = (cov - fitted.shrinkage * np.eye(len(linked))) / (1 - fitted.shrinkage)
            chain = chain._replace(sampler=DenseSampler.of(values, unshrunk, prior_rows))
        return chain._replace(state=Gaussian(mean, cov)).advanced(rng, BURN_IN)

    def advanced(self, rng: np.random.Generator, imputations: int = 1) -> "TableChain":
        """Return the chain once its state is all but independent of this one."""
        if self.sampler is None or self.state is None:
            return self
        state = self.state
        for _ in range(imputations * self.sampler.thinning):
            state = self.sampler.step(state, rng)
        return self._replace(state=state)

    def model(self, rng: np.random.Generator) -> Gaussian:
        """Return the state in the table's units, with a draw for each column that is not linked."""
        variance = self.counts / rng.chisquare(np.maximum(self.counts - 1, 1))
        mean = rng.normal(0, np.sqrt(variance / self.counts))
        linked, scale = self.linked, self.scale
        cov: np.ndarray | LowRank
        if self.state is not None:
            mean[linked] = self.state.mean
        if self.state is not None and isinstance(form := self.state.structure, LowRank):
            factor = np.zeros((len(mean), form.factor.shape[1]))
            factor[linked], variance[linked] = form.factor, form.diagonal
            cov = LowRank(factor * scale[:, None], variance * scale**2)
        else:
            cov = np.diag(variance)
            if self.state is not None:
                cov[np.ix_(linked, linked)] = self.state.cov
            cov *= np.outer(scale, scale)
        return Gaussian(self.centre + scale * mean, cov)
