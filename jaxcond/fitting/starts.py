"""Where a search starts, and the subset of the data that it runs on."""

import jax
import numpy as np
import scipy.signal

from jaxcond.fitting.coordinates import Space
from jaxcond.fitting.scales import role_of, roles
from jaxcond.gp.model import Rows

CLUSTERS = 8
MAX_FREQUENCIES = 4000
PEAKS = 3
# In standard deviations: origins are tried at the ends of the data too, and a little beyond.
ORIGIN_SCATTER = 2


def subset(rows: Rows, size: int) -> Rows:
    """Take half the rows at random, to see long distances, and half in clusters, for short ones."""
    rows = jax.tree.map(np.asarray, rows)
    rng = np.random.default_rng(0)
    present = np.flatnonzero(~np.isnan(rows.y))
    if len(present) <= size:
        return jax.tree.map(lambda x: x[present], rows)
    spread = rows.X.std(0)
    points = rows.X[present] / np.where(spread > 0, spread, 1)
    ranking = rng.uniform(1, 2, len(present))
    for centre in points[rng.choice(len(present), CLUSTERS)]:
        squared = np.sum((points - centre) ** 2, 1)
        ranking[np.argpartition(squared, size // (2 * CLUSTERS))[: size // (2 * CLUSTERS)]] = 0
    chosen = np.sort(present[np.argsort(ranking)[:size]])
    return jax.tree.map(lambda x: x[chosen], rows)


def candidates(space: Space, rows: Rows, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return starting points, and the direction that scales the signal and the noise together.

    Lengthscales range from the spacing of the data to their extent, and the noise from a small
    part of the variance to all of it.
    """
    rng, entries = np.random.default_rng(0), space.entries()
    X, y = (np.asarray(x, float)[~np.isnan(np.asarray(rows.y))] for x in rows[:2])
    found = list(roles(space.gp.kernel, np.arange(X.shape[1]), set(space.free)))
    points, scaling = np.zeros((count, len(entries))), np.zeros(len(entries))

    # Some candidates take the scale of the whole data, some that of their crowded parts.
    nearness = np.random.default_rng(1).uniform(-0.5, 1.5, (count, 1)).clip(0, 1)

    def spread(low: float, high: float) -> np.ndarray:
        return rng.permutation(np.linspace(low, high, count))[:, None]

    origin, unit, logarithmic = map(np.asarray, (space.origin, space.unit, space.logarithmic))
    alike = _alike(space)
    variances = [role_of(entries[own[0]], found) for (_, _, v), own in alike.items() if v]
    for (path, is_length, is_variance), own in alike.items():
        parameter = entries[own[0]]
        role = role_of(parameter, found)
        jitter = rng.normal(size=(count, len(own))) * (rng.random((count, 1)) < 0.7)
        if is_variance:
            share = 0 if role is None else role.share
            alone = share in (1, None) and sum(other is role for other in variances) == 1
            scaling[own] = share is not None
            points[:, own] = spread(-7, 0) if share == 0 else spread(-5, 0) * (not alone)
        elif role is None:
            continue
        elif path.endswith(".period") and logarithmic[own].all():
            for column, index, given in zip(
                role.columns, own, np.ravel(parameter.value), strict=False
            ):
                periods = np.log([abs(given), *_periods(X[:, column], y)])
                points[:, index] = (rng.choice(periods, count) - origin[index]) / unit[index]
        elif is_length:
            finest = -np.log(max(2, len(y))) / len(role.columns) - 1 / len(role.columns) ** 0.5
            points[:, own] = spread(finest + 1.5 / len(role.columns), 1) + jitter * (len(own) > 1)
            per_column = len(own) == len(role.columns) > 1
            points[:, own] += nearness * _crowding(X[:, role.columns], per_column)
        else:
            points[:, own] = jitter * (ORIGIN_SCATTER if parameter.units == "origin" else 0.7)
    return points, scaling


def _alike(space: Space) -> dict[tuple[str, bool, bool], list[int]]:
    """Group the coordinates by their leaf, and by whether they are lengths or variances."""
    groups: dict[tuple[str, bool, bool], list[int]] = {}
    paths = [parameter.path for parameter in space.entries()]
    kinds = zip(paths, space.lengths.tolist(), space.variances.tolist(), strict=True)
    for index, kind in enumerate(kinds):
        groups.setdefault(kind, []).append(index)
    return groups


def _crowding(X: np.ndarray, per_column: bool) -> np.ndarray:
    """Return the log of the share of the spread that is left without the wide gaps in the data."""
    gaps = [np.diff(np.unique(column)) for column in X.T]
    # Evenly scattered points fill about two standard deviations at their median gap.
    filled = np.array([np.median(each) * len(each) / 2 if len(each) else 0 for each in gaps])
    spread = X.std(0)
    if not per_column:
        filled, spread = (np.sum(x**2, keepdims=True) ** 0.5 for x in (filled, spread))
    return np.log(np.clip(filled / np.where(filled > 0, spread, 1) + (filled == 0), 1e-6, 1))


def _periods(x: np.ndarray, y: np.ndarray) -> list[float]:
    """Return the periods of the highest peaks in the periodogram of the detrended targets."""
    distinct = np.unique(x)
    if len(distinct) < 8:
        return []
    x, extent = x - distinct[0], np.ptp(distinct)
    residual = y - np.polynomial.Polynomial.fit(x, y, 2)(x)
    frequencies = np.arange(1.5, 0.5 * extent / np.quantile(np.diff(distinct), 0.25), 0.2)
    frequencies = frequencies[:MAX_FREQUENCIES] / extent
    if len(frequencies) < 3:
        return []
    power = scipy.signal.lombscargle(x, residual, 2 * np.pi * frequencies)
    peaks = scipy.signal.find_peaks(power)[0]
    return list(1 / frequencies[peaks[np.argsort(-power[peaks])[:PEAKS]]])
