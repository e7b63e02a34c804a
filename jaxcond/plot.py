"""Pictures. Each function draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from typing import Any, Literal

import numpy as np
from scipy.special import ndtri

from jaxcond.boundary.dates import DATES
from jaxcond.boundary.inputs import as_floats
from jaxcond.extras import needs_extra
from jaxcond.fitting.result import Fit
from jaxcond.gaussian import naming
from jaxcond.gaussian.conditioning import impute
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.gaussian.marginals import marginal
from jaxcond.gaussian.selection import select
from jaxcond.gp.centring import about, restored
from jaxcond.gp.posterior import Posterior
from jaxcond.gp.prediction import predict

with needs_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes

FIELD_RESOLUTION = 100


def band(
    post: Posterior, X_new: Any, level: float = 0.95, noisy: bool = False, ax: Axes | None = None
) -> Axes:
    """Draw the data, and the predicted mean with its band of probability `level`, in one column."""
    inputs, targets = _data(post, 1, "band")
    ax = ax or plt.subplots()[1]
    x, known = np.sort(post.as_inputs(X_new)[:, 0]), inputs[:, 0]
    mean, deviation = _moments(post, x[:, None], noisy)
    if post.gp.labels and set(post.gp.labels.kinds or ()) & set(DATES):
        x, known = ((1e6 * seconds).astype("datetime64[us]") for seconds in (x, known))
    reach = ndtri((1 + level) / 2) * deviation
    ax.plot(known, targets, ".", color="0.25", markersize=3, label="data")
    (line,) = ax.plot(x, mean, linewidth=1.2, label="mean")
    style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.25, "linewidth": 0}
    ax.fill_between(x, mean - reach, mean + reach, label=f"{level:.0%} band", **style)
    ax.set(xlabel=post.names[0] if post.names else ax.get_xlabel())
    ax.legend()
    return ax


def field(
    post: Posterior,
    show: Literal["mean", "deviation", "both"] = "both",
    extent: tuple[float, float, float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Map a posterior over two columns: its mean, its standard deviation, or both.

    With both, colour gives the mean and contours the deviation. `extent` is (left, right, bottom,
    top), by default that of the data.
    """
    inputs, targets = _data(post, 2, "field")
    if show not in ("mean", "deviation", "both"):
        raise ValueError(f'`show` must be "mean", "deviation" or "both", not {show!r}.')
    ax = ax or plt.subplots()[1]
    known = inputs[~np.isnan(targets)]
    limits = (
        np.column_stack([known.min(0), known.max(0)])
        if extent is None
        else np.reshape(extent, (2, 2))
    )
    x, y = np.meshgrid(*(np.linspace(low, high, FIELD_RESOLUTION) for low, high in limits))
    mean, deviation = (
        v.reshape(x.shape) for v in _moments(post, np.column_stack([x.flat, y.flat]), False)
    )
    name, values, colours = (
        ("standard deviation", deviation, "magma")
        if show == "deviation"
        else ("mean", mean, "viridis")
    )
    ax.figure.colorbar(ax.pcolormesh(x, y, values, cmap=colours), ax=ax, label=name)
    if show == "both":
        ax.clabel(ax.contour(x, y, deviation, 4, colors="white", linewidths=0.7), fontsize=7)
    ax.plot(
        *known.T,
        "o",
        color="white",
        markeredgecolor="black",
        markersize=min(5, 60 / len(known) ** 0.5),
    )
    if post.names:
        ax.set(xlabel=post.names[0], ylabel=post.names[1])
    return ax


def ellipses(
    gaussian: Gaussian,
    observed: Any = None,
    values: Any = None,
    dims: Any = (0, 1),
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Outline the region of probability `level` of two coordinates, before and after conditioning.

    `observed` and `values` are as for `condition`, and `dims` may be names. If one of `dims` is
    observed, the conditional region is a segment.
    """
    if gaussian.mean.ndim != 1:
        raise ValueError("`ellipses` draws one Gaussian, not a batch.")
    ax = ax or plt.subplots()[1]
    size = len(gaussian.mean)
    dims = select(dims, size, gaussian.labels).chosen.positions()
    pair = marginal(gaussian, dims)
    _outline(ax, pair.mean, pair.cov, level, "joint")
    if observed is not None:
        (_, selection, values), _ = naming.condition(gaussian, observed, values)
        row = np.full(size, np.nan)
        row[select(selection, size).chosen.positions()] = as_floats(values, "values")
        pair = marginal(impute(gaussian, row), dims)
        _outline(ax, pair.mean, pair.cov, level, "conditional")
    titles = pair.names or [f"x[{dim}]" for dim in dims]
    ax.set(xlabel=titles[0], ylabel=titles[1])
    ax.legend()
    return ax


def history(fit: Fit, ax: Axes | None = None) -> Axes:
    """Draw the objective after each step of a fit."""
    ax = ax or plt.subplots()[1]
    values = np.asarray(fit.history).T
    ax.plot(np.arange(1, len(values) + 1), values, marker=".")
    ax.set(xlabel="step", ylabel="objective")
    ax.locator_params(axis="x", integer=True)
    return ax


def _data(post: Posterior, count: int, name: str) -> tuple[Any, Any]:
    """Return the inputs, which must have `count` columns, and the targets."""
    if post.rows.X.shape[1] != count:
        raise ValueError(
            f"`{name}` draws {count} input column(s), but the data have {post.rows.X.shape[1]}."
        )
    X: Any = np.asarray(post.rows.X, float)
    y: Any = np.asarray(post.rows.y, float)
    return about(post.frame.origin, X, 1), restored(post.frame.origin, X, y)


def _moments(post: Posterior, X: np.ndarray, noisy: bool) -> tuple[np.ndarray, np.ndarray]:
    prediction = predict(post, X, noisy)
    return np.asarray(prediction.mean), np.sqrt(prediction.variance)


def _outline(ax: Axes, mean: Any, cov: Any, level: float, label: str) -> None:
    variances, axes = np.linalg.eigh(np.asarray(cov, float))
    flat = np.min(np.diag(cov)) == 0
    radius = ndtri((1 + level) / 2) if flat else np.sqrt(-2 * np.log1p(-level))
    angles = np.linspace(0, 2 * np.pi, 201)
    circle = radius * np.stack([np.cos(angles), np.sin(angles)])
    (line,) = ax.plot(
        *(np.asarray(mean)[:, None] + axes * np.sqrt(abs(variances)) @ circle), label=label
    )
    ax.plot(*np.asarray(mean), "+", color=line.get_color(), markersize=10)
