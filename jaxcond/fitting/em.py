"""The mean and covariance of a table with gaps, by EM with Anderson's acceleration."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array

from jaxcond.fitting.result import Fit
from jaxcond.fitting.table import Table
from jaxcond.gaussian.density import LOG_2PI
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.linalg.masked_sums import MaskedSums, masked_sums
from jaxcond.linalg.products import gram_of
from jaxcond.linalg.subsets import inverts_safely
from jaxcond.linalg.tolerances import epsilon, rank_tolerance

MEMORY = 20
# Factoring padded matrices with this many entries in all takes as long as compiling the subsets.
MIN_SUBSET_ENTRIES = 2**27
USUAL_STEPS = 16
USE_RANK = "Pass `rank=` to fit a factor model, which needs fewer rows."


def fit_dense(table: Table, steps: int, bar: Any) -> Fit:
    """Return the fit to the standardised table."""
    size, dtype, varying = len(table.scale), table.scale.dtype, table.scale > 0
    rows = int(table.total(_rows_with, varying, False))
    if 0 < rows <= varying.sum():
        raise ValueError(
            f"{rows} rows cannot determine the covariance of {varying.sum()} columns. {USE_RANK}"
        )
    # The likelihood is unbounded at a singular covariance, so eigenvalues stop at this floor.
    floor = min(100 * rank_tolerance(size, dtype), _small(dtype))
    trial = best = np.vstack([np.zeros(size), np.eye(size)])
    points: list[np.ndarray] = []
    images: list[np.ndarray] = []
    history, converged, least = [-np.inf], False, 1.0
    while len(history) <= steps and not converged:
        score, image = _em_step(table, trial, max(rows, 1), max(USUAL_STEPS, 2 * len(history)))
        bar.update()
        rounding = 1e-3 + epsilon(dtype) * (100 * abs(history[-1]) + rows / least)
        if len(points) > 1 and not score >= history[-1] - rounding:
            del points[:-1], images[:-1]  # the extrapolation overshot: go on from a plain step
            trial = images[-1]
            history.append(history[-1])
            continue
        best, points = trial, [*points[-MEMORY:], trial]
        images = [*images[-MEMORY:], _floored(image, floor)]
        history.append(score)
        least, measure = _measure(best[1:], dtype)
        moves = measure(np.array(images) - np.array(points))
        trial = _floored(_extrapolate(moves, np.array(images)), floor)
        # The extrapolated step estimates the distance to the optimum, where a plain one is short.
        distance = max(abs(measure(trial - best)).max(), abs(moves[-1]).max())
        converged = distance < 10 * epsilon(dtype) ** 0.52
    gaussian = Gaussian(best[0].astype(dtype), best[1:].astype(dtype))
    notes = _notes(table, best[1:], floor)
    return Fit(gaussian, history[-1], converged, np.array(history[1:]), notes)


def _em_step(table: Table, point: np.ndarray, rows: int, steps: int) -> tuple[float, np.ndarray]:
    """Return the log-likelihood, and the moments of the table as this point would impute it."""
    mean, cov, dtype = point[0], point[1:], table.scale.dtype
    large = len(cov) > 2 and steps * rows * cov.size >= MIN_SUBSET_ENTRIES
    subsets = large and inverts_safely(np.diag(cov), np.diag(np.linalg.inv(cov)), dtype)
    sums = table.total(STEP_SUMS[bool(subsets)], point.astype(dtype))
    values = table.counts[table.scale > 0].sum()
    score = -(sums.log_determinant + sums.quadratic + LOG_2PI * values) / 2
    shift = sums.shift / rows
    return score, np.vstack([mean + shift, cov + sums.excess / rows - np.outer(shift, shift)])


def _sums(subsets: bool, rows: Array, point: Array) -> MaskedSums:
    return masked_sums(point[1:], ~jnp.isnan(rows), rows - point[:1], subsets)


STEP_SUMS = {subsets: functools.partial(_sums, subsets) for subsets in (False, True)}


def _small(dtype: Any) -> float:
    """Return the eigenvalue of a correlation matrix below which rounding starts to show."""
    return epsilon(dtype) ** 0.45


def _measure(cov: np.ndarray, dtype: Any) -> tuple[float, Callable[[np.ndarray], np.ndarray]]:
    """Return the least eigenvalue, and a map under which a move counts along the thin axes too."""
    values, vectors = np.linalg.eigh(cov)
    whitening = vectors / np.sqrt(np.maximum(values, _small(dtype)))
    left = scipy.linalg.block_diag(1, whitening.T)
    return values[0], lambda moves: left @ moves @ whitening


def _extrapolate(moves: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Mix the recent images so that the same mix of the moves to them is least."""
    steps = moves.reshape(len(moves), -1)
    changes = steps[:-1] - steps[-1]
    weights = np.linalg.lstsq(changes.T, -steps[-1], rcond=1e-10)[0]
    return images[-1] + np.tensordot(weights, images[:-1] - images[-1], 1)


def _floored(point: np.ndarray, floor: float) -> np.ndarray:
    cov = (point[1:] + point[1:].T) / 2
    values, vectors = np.linalg.eigh(cov)
    return np.vstack([point[0], cov + (vectors * np.maximum(floor - values, 0)) @ vectors.T])


def _rows_with(rows: Array, columns: Array, every: Array) -> Array:
    """Count the rows that hold every one, or else any, of the columns."""
    seen = jnp.sum(~jnp.isnan(rows) & columns[None], 1)
    return jnp.sum(seen >= jnp.where(every, columns.sum(), 1))


def _pair_counts(rows: Array) -> Array:
    return gram_of((~jnp.isnan(rows)).astype(rows.dtype))


def _notes(table: Table, cov: np.ndarray, floor: float) -> tuple[str, ...]:
    notes, varying = [], table.scale > 0
    values, vectors = np.linalg.eigh(cov)
    thin, flat = (
        np.linalg.norm(vectors[:, values < 2 * limit], axis=1) > 1e-2
        for limit in (_small(table.scale.dtype), floor)
    )
    # Any few rows lie in some plane. Only a plane that many rows share is a fact about the data.
    if thin.any() and table.total(_rows_with, thin, True) <= thin.sum():
        raise ValueError(
            "The likelihood has no maximum: too few rows hold the columns "
            f"{np.flatnonzero(thin).tolist()} together. {USE_RANK}"
        )
    if flat.any():
        notes.append(
            f"The columns {np.flatnonzero(flat).tolist()} obey an exact linear relation. Its "
            f"variance is held at {floor:.0e} of theirs, where the likelihood would be unbounded."
        )
    apart = np.argwhere((table.total(_pair_counts) == 0) & varying & varying[:, None])
    if len(apart):
        notes.append(
            f"No row holds both columns {apart[0].tolist()}, so the data do not determine their "
            "covariance."
        )
    return tuple(notes)
