"""The mean and covariance of a table with gaps, by EM with Anderson's acceleration."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from tqdm import tqdm

from jaxcond.fitting.descent import Run, Scalar, State, minimize
from jaxcond.fitting.table import Table
from jaxcond.gaussian.density import LOG_2PI
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.linalg.masked_sums import MaskedSums, masked_sums
from jaxcond.linalg.subsets import inverts_safely
from jaxcond.linalg.tolerances import epsilon, least_fitted_share, rank_tolerance

# The extrapolation mixes this many earlier steps with the last.
MEMORY = 20
# Factoring padded matrices with this many entries in all takes as long as compiling the subsets.
MIN_SUBSET_ENTRIES = 2**27
USUAL_STEPS = 16
# A step has overshot if it loses more than this many nats, besides rounding.
MAX_LOSS = 1e-3
# Remembered moves are whitened anew when the whitened covariance is this far from the identity.
MAX_DRIFT = 0.1
# A rough fit stops this many standard errors from the optimum.
ROUGH_DISTANCE = 0.3
REMEDY = 'Pass `shrinkage="auto"`, or `rank=` to fit a factor model: both need fewer rows.'


class _Point(NamedTuple):
    """A mean stacked on a covariance, and the covariance's eigenvalues and eigenvectors."""

    moments: Float[np.ndarray, "1+d d"]
    values: np.ndarray
    vectors: np.ndarray


class _Anderson(NamedTuple):
    """A `Method` that mixes recent images under EM. It remembers them, and the moves to them.

    Moves are measured in whitened coordinates, so that they count along the thin axes too.
    """

    floor: float
    rows: int
    dtype: np.dtype
    tolerance: float

    def begin(self, point: _Point) -> State:
        return State(point, np.inf, point, False, False, ([], [], [], point.vectors))

    def step(self, state: State, value: Scalar, moments: np.ndarray) -> State:
        images, moves, whitened, whitening = state.memory
        point, eps = state.trial, epsilon(self.dtype)
        if len(images) > 1:
            rounding = eps * (100 * abs(state.value) + self.rows / state.point.values[0])
            if not value <= state.value + MAX_LOSS + rounding:  # go on from a plain step instead
                memory = images[-1:], moves[-1:], whitened[-1:], whitening
                return state._replace(trial=images[-1], memory=memory)
        deviations = np.sqrt(np.maximum(point.values, least_fitted_share(self.dtype)))
        root = whitening.T @ (point.vectors * deviations)
        if abs(root @ root.T - np.eye(len(root))).max() > MAX_DRIFT:
            whitening = point.vectors / deviations
            whitened = [_whiten(move, whitening) for move in moves]
        images = [*images[-MEMORY:], _floored(moments, self.floor)]
        moves = [*moves[-MEMORY:], images[-1].moments - point.moments]
        whitened = [*whitened[-MEMORY:], _whiten(moves[-1], whitening)]
        trial = _floored(_extrapolate(np.array(whitened), images), self.floor)
        # The extrapolated step estimates the distance to the optimum, where a plain one is short.
        distance = abs(np.append(_whiten(trial.moments - point.moments, whitening), whitened[-1]))
        converged = distance.max() < self.tolerance
        return State(
            point, value, trial, converged, converged, (images, moves, whitened, whitening)
        )


class FullCovariance:
    """The `Family` of all Gaussians."""

    def predictors(self, table: Table) -> int:
        return int(table.linked.sum())

    def support(self, table: Table) -> float:
        return table.pair_counts().min()

    def start(self, table: Table) -> _Point:
        size = len(table.scale)
        return _Point(np.vstack([np.zeros(size), np.eye(size)]), np.ones(size), np.eye(size))

    def improve(
        self, table: Table, start: _Point, prior_rows: float, steps: int, bar: tqdm, rough: bool
    ) -> Run:
        size, dtype, rows = len(table.scale), table.dtype, max(table.rows, 1)
        shrinkage = prior_rows / (rows + prior_rows)

        def evaluate(point: _Point) -> tuple[float, np.ndarray]:
            loss, moments = _em_step(table, point)
            moments[1:] = (1 - shrinkage) * moments[1:] + shrinkage * np.eye(size)
            penalty = np.sum(np.log(point.values) + 1 / point.values - 1) / 2
            return loss + prior_rows * penalty, moments

        # The likelihood is quadratic at its optimum, so it hides distances under about √ε.
        finest = 10 * epsilon(dtype) ** 0.52
        tolerance = max(finest, rough * ROUGH_DISTANCE / rows**0.5)
        method = _Anderson(variance_floor(size, dtype), rows, dtype, tolerance)
        return minimize(evaluate, method, start, steps, bar)

    def loss(self, table: Table, point: _Point) -> float:
        return _em_step(table, point)[0]

    def gaussian(self, table: Table, point: _Point) -> Gaussian:
        scale, moments = table.scale, point.moments.astype(table.scale.dtype)
        return Gaussian(table.centre + scale * moments[0], moments[1:] * np.outer(scale, scale))

    def check_rows(self, table: Table) -> None:
        if 0 < table.rows <= table.linked.sum():
            raise ValueError(
                f"{table.rows} rows cannot determine the covariance of {table.linked.sum()} "
                f"columns. {REMEDY}"
            )

    def check_maximum(self, table: Table, point: _Point) -> None:
        thin = _columns_under(least_fitted_share(table.dtype), point)
        # Any few rows lie in some plane. Only a plane that many rows share is a fact of the data.
        if thin.any() and table.rows_with(thin) <= thin.sum():
            raise ValueError(
                "The likelihood has no maximum: too few rows hold the columns "
                f"{table.named(thin)} together. {REMEDY}"
            )

    def notes(self, table: Table, point: _Point) -> list[str]:
        notes, floor = [], variance_floor(len(table.scale), table.dtype)
        if (flat := _columns_under(floor, point)).any():
            notes.append(
                f"The columns {table.named(flat)} obey an exact linear relation. Its variance is "
                f"held at {floor:.0e} of theirs, where the likelihood would be unbounded."
            )
        if len(apart := np.argwhere(table.pair_counts() == 0)):
            pair = table.named(np.isin(np.arange(len(flat)), apart[0]))
            notes.append(
                f"No row holds both columns {pair}, so the data do not determine their covariance."
            )
        return notes


def variance_floor(size: int, dtype: DTypeLike) -> float:
    """Return the least eigenvalue of a fit, as the likelihood is unbounded at a singular one."""
    return min(100 * rank_tolerance(size, dtype), least_fitted_share(dtype))


def _em_step(table: Table, point: _Point) -> tuple[float, np.ndarray]:
    """Return the loss, and the moments of the table as imputed."""
    mean, cov, dtype = point.moments[0], point.moments[1:], table.dtype
    rows, expected_steps = max(table.rows, 1), max(USUAL_STEPS, 2 * next(table.steps))
    large = len(cov) > 2 and expected_steps * rows * cov.size >= MIN_SUBSET_ENTRIES
    subsets = large and inverts_safely(np.diag(cov), point.vectors**2 @ (1 / point.values), dtype)
    sums = table.total(STEP_SUMS[bool(subsets)], point.moments.astype(dtype))
    values = table.counts[table.linked].sum()
    loss = (sums.log_determinant + sums.quadratic + LOG_2PI * values) / 2
    shift = sums.shift / rows
    return loss, np.vstack([mean + shift, cov + sums.excess / rows - np.outer(shift, shift)])


def _sums(subsets: bool, rows: Array, point: Array) -> MaskedSums:
    return masked_sums(point[1:], ~jnp.isnan(rows), rows - point[:1], subsets)


STEP_SUMS = {subsets: functools.partial(_sums, subsets) for subsets in (False, True)}


def _whiten(move: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    return np.append(move[0] @ whitening, whitening.T @ move[1:] @ whitening)


def _extrapolate(moves: np.ndarray, images: list[_Point]) -> np.ndarray:
    """Mix the recent images so that the same mix of the moves to them is least."""
    weights = np.linalg.lstsq((moves[:-1] - moves[-1]).T, -moves[-1], rcond=1e-10)[0]
    moments = np.array([image.moments for image in images])
    return moments[-1] + np.tensordot(weights, moments[:-1] - moments[-1], 1)


def _floored(moments: np.ndarray, floor: float) -> _Point:
    cov = (moments[1:] + moments[1:].T) / 2
    values, vectors = np.linalg.eigh(cov)
    cov += (vectors * np.maximum(floor - values, 0)) @ vectors.T
    return _Point(np.vstack([moments[0], cov]), np.maximum(values, floor), vectors)


def _columns_under(variance: float, point: _Point) -> np.ndarray:
    """Return the columns that take part in a combination with about this variance, or less."""
    return np.linalg.norm(point.vectors[:, point.values < 2 * variance], axis=1) > 1e-2
