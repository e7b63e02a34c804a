"""A factor model of a table with gaps, by L-BFGS in coordinates that the model itself whitens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from tqdm import tqdm

from jaxcond.covariance import LowRank
from jaxcond.fitting.descent import Run, State, Vector, minimize
from jaxcond.fitting.lbfgs import LBFGS
from jaxcond.fitting.table import Table
from jaxcond.gaussian.density import LOG_2PI
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.linalg.factor_sums import factor_sums
from jaxcond.linalg.products import matmul
from jaxcond.linalg.tolerances import least_fitted_share

POWER_STEPS, SPARE_COMPONENTS = 12, 5
# A run stops when a step gains less than this many nats for each value in the table.
TOLERANCE, ROUGH_TOLERANCE = 1e-10, 1e-5
# Coordinates are whitened anew when the precision has changed by this factor.
MAX_DRIFT = 4
# A factor weaker than this, beside the noise, is whitened as if it were this strong.
LEAST_STRENGTH = 0.1
REMEDY = 'Lower `rank=`, or pass `shrinkage="auto"`.'

# A row for each column: its mean, the root of its own variance, and its loadings.
Point = Float[np.ndarray, "d 2+r"]


class Factors(NamedTuple):
    """The `Family` of Gaussians with a `LowRank` covariance."""

    rank: int

    def predictors(self, table: Table) -> int:
        return self.rank + 1

    def support(self, table: Table) -> float:
        return table.counts[table.linked].min()

    def start(self, table: Table) -> Point:
        factor = _principal_components(table, self.rank) * table.linked[:, None]
        own = np.maximum(1 - np.sum(factor**2, 1), 0.05) - least_fitted_share(factor.dtype)
        return np.column_stack([np.zeros_like(own), np.sqrt(own), factor])

    def improve(
        self, table: Table, start: Point, prior_rows: float, steps: int, bar: tqdm, rough: bool
    ) -> Run:
        run = Run(start, np.inf, False, np.empty(0, start.dtype), None)
        tolerance = (ROUGH_TOLERANCE if rough else TOLERANCE) * table.counts.sum()
        while True:
            chart = _Chart(table, run.point, prior_rows)
            last = chart.descend(tolerance, steps - len(run.history), bar)
            run = last._replace(history=np.append(run.history, last.history))
            if run.converged or len(run.history) >= steps or not chart.is_stale(run.point):
                return run

    def loss(self, table: Table, point: Point) -> float:
        return _penalised(table, point, 0)[0]

    def gaussian(self, table: Table, point: Point) -> Gaussian:
        (mean, noise, factor), scale = _parts(point), table.scale
        cov = LowRank(factor * scale[:, None], noise * scale**2)
        return Gaussian(table.centre + scale * mean, cov)

    def check_rows(self, table: Table) -> None:
        if self.rank + 1 >= table.counts.max():
            raise ValueError(
                f"{table.counts.max():.0f} rows cannot determine {self.rank} factors. {REMEDY}"
            )

    def check_maximum(self, table: Table, point: Point) -> None:
        """A column's own variance may be zero at a true maximum, so that earns only a note."""

    def notes(self, table: Table, point: Point) -> list[str]:
        spent = point[:, 1] ** 2 < 10 * least_fitted_share(point.dtype)
        note = f"The factors explain the columns {table.named(spent)} entirely."
        return [note] if spent.any() else []


class _Spectrum:
    """The covariance as diag(σ) (I + U diag(λ) Uᵀ) diag(σ), for the noise's deviations σ."""

    def __init__(self, point: Point) -> None:
        _, self.noise, factor = _parts(point.astype(float), point.dtype)
        self.deviation = np.sqrt(self.noise)[:, None]
        self.axes, values, self.rotation = np.linalg.svd(factor / self.deviation, False)
        self.strengths = values**2
        # The inverse is diag(1 / noise) − B Bᵀ for this B.
        self.explained = self.axes * values / np.sqrt(1 + self.strengths) / self.deviation
        self.precision = 1 / self.noise - np.sum(self.explained**2, 1)

    def solve(self, x: np.ndarray) -> np.ndarray:
        return x / self.noise[:, None] - self.explained @ (self.explained.T @ x)

    def stretch(self, x: np.ndarray) -> np.ndarray:
        """Multiply by the symmetric root of I + U diag(λ) Uᵀ."""
        return x + (self.axes * (np.sqrt(1 + self.strengths) - 1)) @ (self.axes.T @ x)


class _Chart:
    """Linear coordinates around a point, in which the Fisher information is nearly the identity.

    In the raw ones the curvatures differ by the factors' strength, which grows with the columns.
    """

    def __init__(self, table: Table, origin: Point, prior_rows: float) -> None:
        self.table, self.origin, self.prior_rows = table, origin, prior_rows
        self.spectrum = spectrum = _Spectrum(origin)
        counts, rows = table.counts[:, None], table.rows + prior_rows
        # The imagined rows tell nothing about the mean.
        evidence = counts + prior_rows * (np.arange(origin.shape[1]) > 0)
        self.scarcity = np.sqrt(rows / np.maximum(evidence, 1))
        own = (2 * spectrum.precision[:, None]) ** -0.5
        self.units = table.linked[:, None] * np.where(_not_own(origin), spectrum.deviation, own)
        boost = np.sqrt(1 + 1 / np.maximum(spectrum.strengths, LEAST_STRENGTH))
        self.mixing = np.eye(origin.shape[1])
        self.mixing[2:, 2:] = (spectrum.rotation.T * boost) @ spectrum.rotation

    def descend(self, tolerance: float, steps: int, bar: tqdm) -> Run:
        """Run until the optimum, or until the coordinates are stale."""

        def evaluate(position: Vector) -> tuple[Any, np.ndarray]:
            loss, slopes = _penalised(self.table, self._point(position), self.prior_rows)
            slopes = (self.scarcity * self._mixed(self.units * slopes)).ravel()
            return start.dtype.type(loss), slopes.astype(start.dtype)

        def until(state: State) -> bool:
            return self.is_stale(self._point(state.point))

        start = np.zeros(self.origin.size, self.origin.dtype)
        run = minimize(evaluate, LBFGS.unscaled(tolerance, start), start, steps, bar, until)
        return run._replace(point=self._point(run.point))

    def is_stale(self, point: Point) -> bool:
        drift = _Spectrum(point).precision / self.spectrum.precision
        # This is under one for the origin's factors, and large for any that leave their span.
        tilt = np.sum(point[:, 2:] * self.spectrum.solve(point[:, 2:]), 0)
        return bool(max(drift.max(), 1 / drift.min(), tilt.max()) > MAX_DRIFT)

    def _point(self, position: Vector) -> Point:
        position = np.asarray(position).reshape(self.origin.shape)
        move = self.units * self._mixed(self.scarcity * position)
        return (self.origin + move).astype(self.origin.dtype)

    def _mixed(self, x: np.ndarray) -> np.ndarray:
        """Apply the part of the map that is not diagonal. It is its own transpose."""
        return np.where(_not_own(x), self.spectrum.stretch(x), x) @ self.mixing


def _not_own(point: Point) -> np.ndarray:
    return np.arange(point.shape[1]) != 1


def _parts(point: Any, dtype: Any = None) -> tuple[Any, Any, Any]:
    """Return the mean, each column's own variance, and the loadings."""
    # A square, unlike an exponential, reaches its bound in a finite number of steps.
    return point[:, 0], least_fitted_share(dtype or point.dtype) + point[:, 1] ** 2, point[:, 2:]


def loss_and_slopes(rows: Array, point: Array) -> tuple[Array, Array]:
    point = point.reshape(rows.shape[1], -1)
    mean, noise, factor = _parts(point)
    sums = factor_sums(factor, noise, ~jnp.isnan(rows), rows - mean[None])
    return sums.value, jnp.column_stack([-sums.residual, 2 * point[:, 1] * sums.noise, sums.factor])


def _penalised(table: Table, point: Point, prior_rows: float) -> tuple[float, np.ndarray]:
    """Return the loss with that of the imagined rows, and its slopes."""
    loss, slopes = table.total(loss_and_slopes, point)
    loss = loss + LOG_2PI * table.counts[table.linked].sum() / 2
    if not prior_rows:
        return loss, slopes
    # The penalty is ½ (log det Σ + tr Σ⁻¹ − D), whose slope in Σ is ½ (Σ⁻¹ − Σ⁻²).
    spectrum = _Spectrum(point)
    precision, noise, explained = spectrum.precision, spectrum.noise, spectrum.explained
    penalty = (np.sum(np.log(noise) + precision - 1) + np.log1p(spectrum.strengths).sum()) / 2
    squared = precision / noise - np.sum(spectrum.solve(explained) * explained, 1)
    pull = spectrum.solve(point[:, 2:])
    extra = [np.zeros(len(point)), point[:, 1] * (precision - squared), pull - spectrum.solve(pull)]
    return loss + prior_rows * penalty, slopes + prior_rows * np.column_stack(extra)


def _principal_components(table: Table, rank: int) -> np.ndarray:
    """Return scaled leading eigenvectors of the correlation matrix, without forming it."""
    weights = np.maximum(table.counts[:, None], 1) ** -0.5
    frequencies = np.random.default_rng(0).uniform(0, np.pi, rank + SPARE_COMPONENTS)
    image = weights * table.total(_mixed_rows, frequencies.astype(weights.dtype))
    for _ in range(POWER_STEPS):
        basis = np.linalg.qr(image)[0]
        image = weights * table.total(_times_gram, weights * basis)
    values, rotation = np.linalg.eigh(basis.T @ image)
    return (basis @ rotation * np.sqrt(0.8 * np.maximum(values, 1e-2)))[:, ::-1][:, :rank]


def _mixed_rows(rows: Array, frequencies: Array) -> Array:
    """Random sums of rows, unlike random vectors, do not depend on the order of the columns."""
    waves = jnp.sin(jnp.outer(jnp.arange(1, len(rows) + 1, dtype=rows.dtype), frequencies))
    return matmul(jnp.where(jnp.isnan(rows), 0, rows).T, waves)


def _times_gram(rows: Array, basis: Array) -> Array:
    rows = jnp.where(jnp.isnan(rows), 0, rows)
    return jax.grad(lambda basis: jnp.sum(matmul(rows, basis) ** 2) / 2)(basis)
