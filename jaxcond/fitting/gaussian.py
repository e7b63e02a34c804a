"""Fit a Gaussian to a table with gaps."""

import functools
import numbers
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxcond.boundary import is_eager
from jaxcond.boundary.labels import Labels, matched_points, names_in
from jaxcond.boundary.platform import platform_of, shaped_for
from jaxcond.boundary.precision import Dtypes, on_host, widest
from jaxcond.fitting.em import FullCovariance
from jaxcond.fitting.factors import Factors
from jaxcond.fitting.family import Family
from jaxcond.fitting.result import Fit, progress_bar
from jaxcond.fitting.shrinkage import Shrinkage, choose_shrinkage, is_scarce
from jaxcond.fitting.table import Table
from jaxcond.gaussian.density import LOG_2PI

MAX_STEPS = 1000


class TableFit(NamedTuple):
    """A fit, its shrinkage as a share and as imagined rows, and how its `Table` was read."""

    fit: Fit
    shrinkage: float
    prior_rows: float
    centre: np.ndarray
    scale: np.ndarray
    linked: np.ndarray


def fit_gaussian(
    table: Any,
    rank: int | None = None,
    steps: int = MAX_STEPS,
    progress: bool | None = None,
    shrinkage: Shrinkage = 0,
) -> Fit:
    """Return the maximum-likelihood Gaussian for the rows of a table, with NaN as missing.

    The estimate is consistent if whether a value is missing depends only on the observed values.
    A constant column gets a variance of zero, and adds nothing to the likelihood.

    Args:
        table: An array or a DataFrame of shape (n, D). It is read in chunks of rows.
        rank: Fit a `LowRank` covariance with this many factors, in time linear in D.
        steps: The most passes over the table, besides those that choose the shrinkage.
        progress: Whether to show a progress bar. By default, long runs do.
        shrinkage: A number s from 0 to 1, or "auto" to pick it by held-out likelihood. The fit
            counts imagined rows with uncorrelated columns as a share s of all rows. A complete
            table with covariance S gives (1 − s) S + s diag S, or with `rank` the factor model of
            that matrix. `history` then includes their penalty, and `log_likelihood` does not.
    """
    table, labels = matched_points(table, "table")
    if not is_eager(table):
        raise ValueError(
            "`fit_gaussian` runs its loop on the host. Call it outside `jit` and `vmap`."
        )
    return fit_table(table, labels, rank, shrinkage, steps, progress).fit


def fit_table(
    table: Any,
    labels: Labels | None,
    rank: int | None,
    shrinkage: Shrinkage,
    steps: int = MAX_STEPS,
    progress: bool | None = None,
) -> TableFit:
    """Do the work of `fit_gaussian`, on an array."""
    if not len(table) or steps < 1 or (rank is not None and not 1 <= rank <= table.shape[1]):
        raise ValueError(
            f"`fit_gaussian` needs rows, steps, and a rank from 1 to {table.shape[1]}, but got "
            f"{len(table)} rows, steps={steps} and rank={rank}."
        )
    is_number = isinstance(shrinkage, numbers.Real) and not isinstance(shrinkage, bool)
    if not (0 <= float(shrinkage) <= 1 if is_number else str(shrinkage) == "auto"):
        raise ValueError(f'`shrinkage` must be a number from 0 to 1 or "auto", not {shrinkage!r}.')
    family = FullCovariance() if rank is None else Factors(rank)
    with progress_bar(progress) as bar, shaped_for(platform_of([table])):
        dtypes = Dtypes.of_algebra([table], eager=True)
        dtypes = dtypes._replace(working=min(dtypes.working, widest()))
        read = functools.partial(Table, table, names_in(labels), dtypes.working)
        found = on_host(dtypes, lambda: _fit(read(), family, shrinkage, steps, bar))
    return found._replace(fit=found.fit.replace(model=found.fit.model.replace(labels=labels)))


def _fit(table: Table, family: Family, shrinkage: Shrinkage, steps: int, bar: tqdm) -> TableFit:
    notes, unshrunk = [], shrinkage == 0
    if unshrunk:
        family.check_rows(table)
    if shrinkage == "auto":
        if (scarce := table.linked & is_scarce(table.counts)).any():
            table = table.part(columns=~scarce)
            notes.append(
                f"The columns {table.named(scarce)} have too few values to show a correlation, "
                "and are taken as independent of the others."
            )
        shrinkage = choose_shrinkage(family, table, bar)
        notes.append(f"Held-out likelihood chose shrinkage={shrinkage:.3g}.")
    share = float(shrinkage)
    if share == 1:
        table = table.part(columns=False)
    prior_rows = table.rows * share / (1 - share) if table.rows else 0
    run = family.improve(table, family.start(table), prior_rows, steps, bar, rough=False)
    if unshrunk:
        family.check_maximum(table, run.point)
    notes += family.notes(table, run.point)

    # The loss leaves out the units, and the columns that keep their own mean and variance.
    independent_values = table.counts[(table.scale > 0) & ~table.linked].sum()
    offset = table.log_jacobian() + independent_values * (1 + LOG_2PI) / 2
    loss = family.loss(table, run.point) if prior_rows else run.value
    model, history = family.gaussian(table, run.point), -np.asarray(run.history) - offset
    fit = Fit(model, -loss - offset, bool(run.converged), history, tuple(notes))
    return TableFit(fit, share, prior_rows, table.centre, table.scale, table.linked)
