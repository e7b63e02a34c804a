"""Fit a Gaussian to a table with gaps."""

import functools
from typing import Any

import numpy as np

from jaxcond.covariance import LowRank
from jaxcond.errors import is_eager
from jaxcond.fitting.em import fit_dense
from jaxcond.fitting.factors import fit_factors
from jaxcond.fitting.result import Fit, progress_bar
from jaxcond.fitting.table import Table
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.inputs import as_points, column_names
from jaxcond.precision import in_precision


def fit_gaussian(
    table: Any, rank: int | None = None, steps: int = 1000, progress: bool | None = None
) -> Fit:
    """Return the maximum-likelihood Gaussian for the rows of a table, with NaN as missing.

    The estimate is consistent if whether a value is missing depends only on the observed values.
    A constant column gets a variance of zero, and adds nothing to the likelihood.

    Args:
        table: An array or a DataFrame of shape (n, D). It is read in chunks of rows.
        rank: Fit a `LowRank` covariance with this many factors, in time linear in D.
        steps: The most passes over the table.
        progress: Whether to show a progress bar. By default, long runs do.
    """
    names, table = column_names(table), as_points(table, "table")
    if not is_eager(table):
        raise ValueError(
            "`fit_gaussian` runs its loop on the host. Call it outside `jit` and `vmap`."
        )
    if not len(table) or steps < 1 or (rank is not None and not 1 <= rank <= table.shape[1]):
        raise ValueError(
            f"`fit_gaussian` needs rows, steps, and a rank from 1 to {table.shape[1]}, but got "
            f"{len(table)} rows, steps={steps} and rank={rank}."
        )
    with progress_bar(progress) as bar:
        return in_precision(functools.partial(_fit, names, rank, steps, bar), table, like=table)


def _fit(names: Any, rank: int | None, steps: int, bar: Any, values: Any) -> Fit:
    table = Table(values, names)
    fit = fit_dense(table, steps, bar) if rank is None else fit_factors(table, rank, steps, bar)
    scale, form = table.scale, fit.model.structure
    cov: Any = (
        LowRank(form.factor * scale[:, None], form.diagonal * scale**2)
        if isinstance(form, LowRank)
        else form.matrix * np.outer(scale, scale)
    )
    model, shift = Gaussian(table.centre + scale * fit.model.mean, cov), table.log_jacobian()
    return Fit(
        model, fit.log_likelihood - shift, bool(fit.converged), fit.history - shift, fit.notes
    )
