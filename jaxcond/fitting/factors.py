"""A factor model of a table with gaps, by the optax loop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcond.covariance import LowRank
from jaxcond.fitting.descent import minimize
from jaxcond.fitting.lbfgs import LBFGS
from jaxcond.fitting.result import Fit
from jaxcond.fitting.table import Table
from jaxcond.gaussian.density import log_density
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.linalg.products import matmul
from jaxcond.linalg.tolerances import epsilon

POWER_STEPS = 12


def fit_factors(table: Table, rank: int, steps: int, bar: Any) -> Fit:
    """Return the fit to the standardised table."""
    dtype, size = table.scale.dtype, len(table.scale)
    if rank + 1 >= table.counts.max():
        raise ValueError(
            f"{table.counts.max():.0f} rows cannot determine {rank} factors. Lower `rank=`."
        )
    factor = _principal_components(table, rank)
    own = np.sqrt(np.maximum(1 - np.sum(factor**2, 1), 0.05))
    start = np.column_stack([np.zeros(size), own, factor]).astype(dtype).ravel()
    method = LBFGS.unscaled(1e-10 * table.counts.sum(), start)
    run = minimize(lambda point: table.total(loss_and_slopes, point), method, start, steps, bar)
    point = run.point.reshape(size, -1)
    spent = np.flatnonzero((point[:, 1] ** 2 < 10 * _floor(dtype)) & (table.scale > 0)).tolist()
    notes = (f"The factors explain the columns {spent} entirely.",) * bool(spent)
    return Fit(_gaussian(point), -run.value, bool(run.converged), -run.history, notes)


def _floor(dtype: Any) -> float:
    """Return the least share of a variance that is a column's own. Zero has no maximum."""
    return epsilon(dtype) ** 0.45


def _gaussian(point: Any) -> Gaussian:
    # A square, unlike an exponential, reaches its bound in a finite number of steps.
    return Gaussian(point[:, 0], LowRank(point[:, 2:], _floor(point.dtype) + point[:, 1] ** 2))


def loss_and_slopes(rows: Array, point: Array) -> Any:
    def loss(point: Array) -> Array:
        gaussian = _gaussian(point.reshape(rows.shape[1], -1))
        return -log_density(gaussian, rows, ~jnp.isnan(rows)).sum()

    return jax.value_and_grad(loss)(point)


def _principal_components(table: Table, rank: int) -> np.ndarray:
    """Return scaled leading eigenvectors of the correlation matrix, without forming it."""
    shape, weights = (len(table.scale), rank + 5), table.counts[:, None] ** -0.5
    image = np.random.default_rng(0).normal(size=shape).astype(table.scale.dtype)
    for _ in range(POWER_STEPS):
        basis = np.linalg.qr(image)[0]
        image = weights * table.total(_times_gram, weights * basis)
    values, rotation = np.linalg.eigh(basis.T @ image)
    return (basis @ rotation * np.sqrt(0.8 * np.maximum(values, 1e-2)))[:, ::-1][:, :rank]


def _times_gram(rows: Array, basis: Array) -> Array:
    rows = jnp.nan_to_num(rows)
    return jax.grad(lambda basis: jnp.sum(matmul(rows, basis) ** 2) / 2)(basis)
