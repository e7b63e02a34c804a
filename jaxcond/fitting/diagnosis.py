"""What a reader of a fitted Gaussian process should be told. The likelihood backs every claim."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxcond.boundary.labels import MAX_LISTED, Labels
from jaxcond.fitting.coordinates import Loss, Space, evaluate, outcome
from jaxcond.fitting.report import entry_names
from jaxcond.gp.means import Trend, frame_of, prior_mean
from jaxcond.gp.model import GP, Rows
from jaxcond.kernels.nonstationary import find_outputs
from jaxcond.parameters import parameters

# Beyond this coordinate, a lengthscale is far beyond the extent of its column.
IDLE = np.log(100)
# A lengthscale has no effect if this much more of it changes the likelihood by less than so much.
FURTHER, NO_EFFECT = np.log(1e6), 0.1
# A gain over independent noise of less than this many nats is no evidence of a signal.
NEGLIGIBLE_EVIDENCE = 0.5
# Data look noise-free if a noise of this share of their variance loses so many nats for each
# observation. One lucky target, such as a repeat, gains a few in all.
FAINT_NOISE, STRONG_EVIDENCE = np.log(1e-6), 0.5

# How many nats are lost if some coordinates take other values.
Cost = Callable[[np.ndarray, np.ndarray | float], float]


def diagnose(
    loss: Loss, point: np.ndarray, value: float, score: float, labels: Labels | None
) -> tuple[str, ...]:
    """Return notes on a fit that is pure noise, and on parameters that ran off to a limit.

    `value` is the loss at the fitted `point`, and `score` the log-likelihood.
    """
    best, gp = outcome(loss, point), loss.space.gp.replace(labels=labels)
    free = (p for p in parameters(gp) if p.path in loss.space.free)
    names = np.array([name for parameter in free for name in entry_names(parameter, gp)])

    def cost(chosen: np.ndarray, values: np.ndarray | float) -> float:
        other = point.copy()
        other[chosen] = values
        return float(evaluate(loss, other)[0] - outcome(loss, other).penalty - value + best.penalty)

    notes = list(_on_targets(loss, score))
    if best.noise_deficit > -1:
        notes.append(_on_least_noise(loss, names, point, cost))
    if loss.rounding is not None:
        coarser = loss.replace(rounding=2 * loss.rounding)
        if abs(evaluate(coarser, point)[0] - value) > NO_EFFECT:
            notes.append(
                "Some noise-free points are too close to tell apart, so the log-likelihood takes "
                f"the targets to be known to {float(loss.rounding):.0e} of the kernel's variance."
            )
    return (*notes, *_on_runaways(loss.space, names, point, cost))


def _on_targets(loss: Loss, score: float) -> Iterator[str]:
    gp, X, y = loss.space.gp, np.asarray(loss.rows.X), np.asarray(loss.rows.y)
    outputs = find_outputs(gp.kernel, np.arange(X.shape[1]))
    members = [X[:, outputs.column] == k for k in range(outputs.number)] if outputs else [True]
    groups = [member & ~np.isnan(y) for member in members]
    if empty := [str(number) for number, group in enumerate(groups) if not group.any()]:
        yield (
            f"There are no data for output {_listed(empty)}, so nothing was learnt about it: its "
            "predictions are arbitrary."
        )
    restricted = isinstance(gp.mean, Trend)
    basis = np.asarray(_trend_basis(gp, loss.rows)) if restricted else np.ones((len(y), 1))
    by_noise = sum(_independent_score(basis[g], y[g], restricted) for g in groups if g.any())
    if abs(score - by_noise) < NEGLIGIBLE_EVIDENCE:
        yield "The fit is pure noise: the kernel explains no more than independent errors do."


@jax.jit
def _trend_basis(gp: GP, rows: Rows) -> jax.Array:
    return prior_mean(gp, frame_of(rows.X, rows.y), rows.X)[1]


def _independent_score(basis: np.ndarray, y: np.ndarray, restricted: bool) -> float:
    """Return the best likelihood of a regression on `basis` with independent errors."""
    weights, _, rank, _ = np.linalg.lstsq(basis, y - y.mean())
    count, squares = len(y) - rank * restricted, np.sum((y - y.mean() - basis @ weights) ** 2)
    if not (count and squares):
        return np.inf
    return -count / 2 * np.log(2 * np.pi * np.e * squares / count)


def _on_least_noise(loss: Loss, names: np.ndarray, point: np.ndarray, cost: Cost) -> str:
    """A rough kernel can take up the scatter of noisy data, so a noise of zero proves nothing."""
    space, count = loss.space, loss.rows.observed()
    noises = np.flatnonzero([p.path.startswith("noise") and p.positive for p in space.entries()])
    faint = noises[point[noises] < FAINT_NOISE]
    clean = [index for index in faint if cost(index, FAINT_NOISE) > STRONG_EVIDENCE * count]
    note = "The noise ran down to the least that can be resolved"
    if not clean:
        return f"{note}, which here does not show that the data have none."
    which = "" if len(clean) == len(noises) else f" that go with {_listed(names[clean].tolist())}"
    return f"{note}: the data{which} look noise-free."


def _on_runaways(space: Space, names: np.ndarray, point: np.ndarray, cost: Cost) -> Iterator[str]:
    def without_effect(chosen: np.ndarray) -> np.ndarray:
        """Try them all at once, then by halves: each trial costs a likelihood."""
        if not len(chosen) or abs(cost(chosen, point[chosen] + FURTHER)) < NO_EFFECT:
            return chosen
        halves = np.array_split(chosen, 2) if len(chosen) > 1 else [chosen[:0]]
        return np.concatenate([without_effect(half) for half in halves])

    is_long = np.asarray(space.lengths) & (point > IDLE)
    idle = without_effect(np.flatnonzero(is_long))
    at_limit = ~is_long & (abs(point) > np.asarray(space.reach) - 1)
    rising = point * np.asarray(space.unit) > 0  # a rate falls as its coordinate rises
    for chosen, where in (
        (idle, "far beyond the data's extent, where {0} no effect"),
        (np.setdiff1d(np.flatnonzero(is_long), idle), "far beyond the data's extent"),
        (np.flatnonzero(at_limit & rising), "to {1} upper limit"),
        (np.flatnonzero(at_limit & ~rising), "to {1} lower limit"),
    ):
        if len(chosen):
            pronouns = ("it has", "its") if len(chosen) == 1 else ("they have", "their")
            yield f"{_listed(names[chosen].tolist())} ran off {where.format(*pronouns)}."


def _listed(names: list[str]) -> str:
    if len(names) > MAX_LISTED:
        names = [*names[: MAX_LISTED - 1], f"{len(names) - MAX_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
