"""Find the scales of a kernel's parameters by trial, where their fields do not declare them.

Each number in turn is moved over many orders of magnitude. If the distance at which correlation
fades follows it by a power law, it is a length, a rate or a square of either. If the kernel's
variance does, it is a variance or an amplitude. The law then gives the value that suits the data.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcond.fitting.descent import Scalar, Vector
from jaxcond.kernels.base import Kernel, Points
from jaxcond.kernels.decay import lost_correlation
from jaxcond.parameters import Parameter

PAIRS = 16
# The logarithms of the factors that a number is multiplied by, from about 1e-24 to 1e24.
RUNG = np.log(4)
MOVES = RUNG * np.arange(-40, 41)
# The shares of the way from one point to another at which their correlation is read.
SHARES = 2.0 ** np.arange(-40, 1)
# Correlation fades where it has lost between these amounts: early, so the shortest length decides.
FADING = 0.02, 0.16
# At a typical length it fades at this share of the way: 0.24 for `RBF`, and 0.05 for `Matern12`.
TYPICAL_SHARE = 0.12
# A slope may miss its power by this share. Distances are read more roughly than variances.
LENGTH_TOLERANCE, VARIANCE_TOLERANCE = 0.15, 0.01
# A response that outruns its law by this factor has jumped.
JUMP = 1.5


class Scales(NamedTuple):
    """What the trials showed about each of some numbers."""

    value: Vector  # the typical one, or else as given
    power: Vector  # of the number, to which a length or the variance is proportional; or zero
    logarithmic: Vector  # false if the number is a logarithm itself, so the law is in its `exp`
    is_length: Vector
    is_variance: Vector


class _Law(NamedTuple):
    power: Array  # zero if there is no law
    move: Array  # that takes the response to its target, or as far as the law holds
    bounded: Array  # whether the response jumps where the law ends


def measure(
    kernel: Callable[[Vector], Kernel],
    given: Vector,
    entries: list[Parameter],
    X: Points,
    present: Bool[Array, " n"],
    variance: Float[Array, ""],
) -> Scales:
    """Return the scales at which `kernel(values)` spans the points, with this `variance`.

    `entries` holds the parameter that each of the `given` values belongs to.
    """
    draws = np.random.default_rng(0).random((2, PAIRS)).astype(X.dtype)
    places = (draws * present.sum().astype(X.dtype)).astype(jnp.int32)
    starts, ends = X[jnp.flatnonzero(present, size=len(X))[places]]

    def log_distance(values: Vector) -> Array:
        def lost(share: Array) -> Array:
            return lost_correlation(kernel(values).pair, starts, starts + share * (ends - starts))

        losses = lax.cummax(jax.vmap(lost)(jnp.asarray(SHARES, X.dtype)))
        low, high = FADING
        unfaded = jnp.log(high / losses.clip(low, high)) / float(np.log(high / low))
        return float(np.log(2)) * (unfaded.sum() - len(SHARES))

    def log_variance(values: Vector) -> Array:
        return jnp.log(kernel(values).diagonal(starts).mean())

    kinds = (
        functools.partial(_try_length, log_distance),
        functools.partial(_try_variance, log_variance, jnp.log(variance)),
    )

    # In turn, so that of two numbers which set the same scale, the second finds it set.
    def step(scales: Scales, trial: _Trial) -> tuple[Scales, None]:
        return lax.switch(trial.kind, kinds, scales, trial), None

    no = jnp.zeros(len(given), bool)
    return lax.scan(step, Scales(given, jnp.zeros_like(given), no, no, no), _trials(entries))[0]


def _trials(entries: list[Parameter]) -> "_Trial":
    """Return the trials, stacked in an order that puts the likelier reading of a number first."""
    # Points that span less than a period cannot tell it from the length beside it.
    places = sorted(range(len(entries)), key=lambda i: not entries[i].path.endswith(".period"))
    trials = [
        (np.int32(kind), np.int32(place), logarithmic, entries[place].positive)
        for logarithmic in (True, False)
        for kind, units in enumerate(("input", "variance"))
        for place in places
        if entries[place].units in (units, None) and (logarithmic or not entries[place].positive)
    ]
    columns: Any = map(np.array, zip(*trials, strict=True))
    return _Trial(*columns)


class _Trial(NamedTuple):
    """One way to move one number."""

    kind: Array  # 0 tries it as a length, and 1 as a variance
    place: Array
    logarithmic: Array
    positive: Array

    def moved(self, values: Vector, move: Array) -> Vector:
        return values.at[self.place].set(_moved(values[self.place], move, self.logarithmic))

    def law(
        self, response: Callable[[Vector], Array], values: Vector, target: Scalar, tolerance: float
    ) -> _Law:
        moves = jnp.asarray(MOVES, values.dtype)
        responses = jax.vmap(lambda move: response(self.moved(values, move)))(moves)
        slopes = jnp.nan_to_num(jnp.diff(responses) / float(RUNG), posinf=0, neginf=0)
        powers = jnp.round(2 * slopes) / 2
        lawful = abs(slopes - powers) < tolerance * abs(powers)
        # A law holds over three rungs in a row: the weight of one term of a sum can mimic two.
        powers = jnp.where(lawful, powers, 0)
        lawful = lawful[1:-1] & (powers[:-2] == powers[1:-1]) & (powers[1:-1] == powers[2:])
        # The highest such place is the nearest to the target.
        best = jnp.where(lawful, responses[1:-2], -jnp.inf).argmax()
        top = best + jnp.where(powers[best] > 0, 3, 0)
        power, height, move = powers[best], responses[top], moves[top]
        bounded = jnp.any((slopes / power > JUMP) & (responses[:-1] + responses[1:] > 2 * height))
        rise = jnp.where(bounded, 0, target - height)
        return _Law(jnp.where(lawful.any(), power, 0), move + rise / power, bounded)

    def recorded(self, scales: Scales, law: _Law, is_length: Scalar, is_variance: Scalar) -> Scales:
        """Enter the law, unless there is none or the number has one already."""
        value = self.moved(scales.value, law.move)[self.place]
        new = (law.power != 0) & (scales.power[self.place] == 0) & jnp.isfinite(value)
        found = Scales(value, law.power, self.logarithmic, is_length, is_variance)
        return jax.tree.map(lambda x, y: jnp.where(new, x.at[self.place].set(y), x), scales, found)


def _moved(values: Vector, moves: Vector, logarithmic: Vector) -> Vector:
    return jnp.where(logarithmic, values * jnp.exp(moves), values + moves)


def _try_length(log_distance: Callable[[Vector], Array], scales: Scales, trial: _Trial) -> Scales:
    law = trial.law(log_distance, scales.value, float(np.log(TYPICAL_SHARE)), LENGTH_TOLERANCE)
    # A length in bounded features, such as a periodic kernel's, cannot reach across the data.
    return trial.recorded(scales, law, ~law.bounded, False)


def _try_variance(
    log_variance: Callable[[Vector], Array], target: Array, scales: Scales, trial: _Trial
) -> Scales:
    law = trial.law(log_variance, scales.value, target, VARIANCE_TOLERANCE)
    typical = trial.moved(scales.value, law.move)
    # Raise this variance by e, and those found before it. If that gives e², they are its factors.
    raises = jnp.where(scales.is_variance, 1 / scales.power, 0).at[trial.place].set(1 / law.power)
    raised = _moved(typical, raises, scales.logarithmic.at[trial.place].set(trial.logarithmic))
    negated = typical.at[trial.place].multiply(-1)
    here, above, opposite = jax.vmap(log_variance)(jnp.stack([typical, raised, negated]))
    # The c in (x − c)(x′ − c) grows like an amplitude, but must stay free to change its sign.
    signed = trial.logarithmic & ~trial.positive & (law.power % 2 == 0) & (opposite != here)
    law = law._replace(power=jnp.where(signed | law.bounded, 0, law.power))
    return trial.recorded(scales, law, False, above - here < JUMP)
