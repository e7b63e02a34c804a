"""What a reader of a fitted Gaussian process should be told."""

import numpy as np

from jaxcond.fitting.coordinates import Loss

# Beyond this coordinate, a lengthscale leaves the kernel constant along its column.
IDLE = np.log(100)
# A gain over independent noise of less than this many nats is no evidence of a signal.
NEGLIGIBLE_EVIDENCE = 0.5


def diagnose(loss: Loss, point: np.ndarray, score: float, noise_deficit: float) -> tuple[str, ...]:
    """Return notes on a fit that is pure noise, and on parameters that ran off to a limit."""
    notes = []
    y = np.asarray(loss.rows.y)
    y = y[~np.isnan(y)]
    by_noise = -len(y) / 2 * np.log(2 * np.pi * np.e * y.var()) if y.var() > 0 else np.inf
    if abs(score - by_noise) < NEGLIGIBLE_EVIDENCE:
        notes.append(
            "The fit is pure noise: the kernel explains no more than independent errors do."
        )
    if noise_deficit > -1:
        notes.append(
            "The noise ran down to the least that can be resolved: the data look noise-free."
        )
    entries, reach = loss.space.entries(), loss.space.reach()
    firsts: dict[str, int] = {}
    for index, parameter in enumerate(entries):
        first = firsts.setdefault(parameter.path, index)
        name = parameter.path + f"[{index - first}]" * (np.size(parameter.value) > 1)
        if parameter.units == "input" and point[index] > IDLE:
            notes.append(f"{name} ran off far beyond the data's extent, where it has no effect.")
        elif abs(point[index]) > reach[index] - 1:
            notes.append(f"{name} ran off to its {'upper' if point[index] > 0 else 'lower'} limit.")
    return tuple(notes)
