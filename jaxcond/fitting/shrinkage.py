"""Choose the shrinkage by cross-validation.

The search is over the number of imagined rows, which unlike their share suits any number of rows.
"""

import math
from typing import Literal

import numpy as np
from tqdm import tqdm

from jaxcond.fitting.family import Family
from jaxcond.fitting.table import Table

Shrinkage = float | Literal["auto"]

FOLDS = 5
# No more folds are run once they hold out this many values of every column.
ENOUGH_HELD_OUT = 64
# With this many rows for each coefficient, overfitting narrows an interval by 2% at most.
PLENTY_OF_ROWS = 50
ROUGH_STEPS = 40
# The candidates, strongest first: multiples of the coefficients in a column's regression, down to
# a fraction of one row. Weaker ones matter only to columns that are nearly collinear.
STRONGEST, RATIO, WEAK = 16, 4, 1 / 16
WEAKER = (1e-3, 1e-5, 0)
# The search ends this many nats below its best. A smaller dip may be chance, with more to gain.
# In a very short table so may any dip, and trying every candidate costs little.
CLEAR_LOSS, VERY_SHORT = 20, 12
# Two values lie on a line with any column. A few more, in a long table, would be outvoted by the
# other columns when one shrinkage is chosen for all.
ALWAYS_SCARCE, NEVER_SCARCE, SCARCE_SHARE = 2, 10, 0.05
GOLDEN_RATIO = (1 + 5**0.5) / 2


def is_scarce(counts: np.ndarray) -> np.ndarray:
    """Return the columns that have too few values to show a correlation."""
    return counts <= np.clip(SCARCE_SHARE * counts.max(), ALWAYS_SCARCE, NEVER_SCARCE - 1)


def choose_shrinkage(family: Family, table: Table, bar: tqdm) -> float:
    """Weaken the shrinkage until the held-out rows become clearly less likely.

    Each fold's fit starts from its last one, which never saw the held-out rows either.
    """
    predictors = family.predictors(table)
    if table.linked.sum() < 2 or family.support(table) >= PLENTY_OF_ROWS * predictors:
        return 0.0
    fewest = table.counts[table.linked].min()
    # Multiples of the golden ratio spread evenly, and follow no period that the gaps may have.
    fold_of_row = (np.arange(len(table.chosen)) * GOLDEN_RATIO % 1 * FOLDS).astype(int)
    folds = range(min(FOLDS, math.ceil(FOLDS * ENOUGH_HELD_OUT / fewest)))
    splits = [(table.part(fold_of_row != k), table.part(fold_of_row == k)) for k in folds]
    points = [family.start(training) for training, _ in splits]

    def held_out_loss(prior_rows: float) -> float:
        for k, (training, _) in enumerate(splits):
            run = family.improve(training, points[k], prior_rows, ROUGH_STEPS, bar, rough=True)
            points[k] = run.point
        return sum(family.loss(held, p) for (_, held), p in zip(splits, points, strict=True))

    candidates = _candidates(predictors, determined=fewest > predictors)
    losses: list[float] = []
    for prior_rows in candidates:
        losses.append(held_out_loss(prior_rows))
        if table.rows > VERY_SHORT and not losses[-1] <= min(losses) + CLEAR_LOSS:
            break
    best = _lowest(candidates[: len(losses)], losses)
    share = best / (table.rows * (1 - 1 / FOLDS) + best)
    return float(f"{share:.3g}")  # as the note shows it, so that it can be passed back


def _candidates(predictors: int, determined: bool) -> list[float]:
    count = math.ceil(math.log(STRONGEST * predictors / WEAK, RATIO))
    return [STRONGEST * predictors / RATIO**k for k in range(count)] + [*WEAKER] * int(determined)


def _lowest(candidates: list[float], losses: list[float]) -> float:
    """Return the best candidate, refined by a parabola through its neighbours on a log scale."""
    best = int(np.nanargmin(losses))
    if best in (0, len(losses) - 1) or not candidates[best + 1] or np.isnan(losses[best + 1]):
        return candidates[best]
    near = slice(best - 1, best + 2)
    curvature, slope, _ = np.polyfit(np.log(candidates[near]), losses[near], 2)
    return math.exp(-slope / (2 * curvature))
