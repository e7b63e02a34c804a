"""Time a job beside its peers: compare the values, alternate the runs, and take medians."""

import dataclasses
import importlib.util
import os
import pathlib
import statistics
import time

import jax
import numpy as np

HEADER = (
    "| Job | jaxcond | Fastest peer | Its time | Ratio | First call, s | Scratch, MB |\n"
    "|---|--:|---|--:|--:|--:|--:|"
)
ROUNDS, MAX_SECONDS = 7, 6
# Each side's threads spin for a while after a call, so each timing follows a pause and a warm call.
PAUSE, MIN_TIMING = 0.12, 0.03


@dataclasses.dataclass(frozen=True)
class Settings:
    dtype: type = np.float64
    scale: str = "cpu"  # or "small" for a smoke test, or "accelerator"

    def pick(self, **sizes):
        return sizes.get(self.scale, sizes["cpu"])

    @property
    def tolerance(self):
        return 1e-6 if self.dtype == np.float64 else 1e-2

    def put(self, *arrays):
        return [jax.device_put(np.asarray(x, self.dtype)) for x in arrays]


class Contender:
    """A call without arguments, and what was measured of it."""

    def __init__(self, call):
        self.call, self.scratch, self.times = call, None, []

    def run(self):
        start = time.perf_counter()
        result = jax.block_until_ready(self.call())
        return result, time.perf_counter() - start

    def time(self):
        time.sleep(PAUSE)
        if not self.times or self.times[-1] < PAUSE:
            self.run()
        samples = [self.run()[1]]
        while sum(samples) < MIN_TIMING:
            samples.append(self.run()[1])
        self.times.append(statistics.median(samples))


def jitted(function, *args):
    """Return a contender that compiles `function` in its first call."""

    def first_call():
        compiled = jax.jit(function).lower(*args).compile()
        contender.scratch = compiled.memory_analysis().temp_size_in_bytes
        contender.call = lambda: compiled(*args)
        return compiled(*args)

    contender = Contender(first_call)
    return contender


def installed(*modules):
    return all(importlib.util.find_spec(module) for module in modules)


def read_data(name):
    """Return a table from the folder that JAXCOND_DATA names, or None."""
    if "JAXCOND_DATA" not in os.environ:
        print(f"Skipped: JAXCOND_DATA does not name a folder with {name}.")
        return None
    import pandas as pd

    return pd.read_csv(pathlib.Path(os.environ["JAXCOND_DATA"]) / name)


def check_equal(name, actual, expected, tolerance):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        error = np.max(abs(np.asarray(a) - np.asarray(e))) / (np.max(abs(np.asarray(e))) or 1)
        if not error <= tolerance:
            raise AssertionError(f"{name} differs from jaxcond by {error:.1e}")


def compare(job, ours, peers, tolerance=None, describe=None, rounds=ROUNDS, bytes_moved=None):
    """Print one row. Results are checked to `tolerance`, or else shown through `describe`."""
    entrants = {"jaxcond": ours} | peers
    entrants = {k: v if isinstance(v, Contender) else Contender(v) for k, v in entrants.items()}
    results, first = {}, {}
    for name, contender in entrants.items():
        results[name], first[name] = contender.run()
        if describe is None:
            check_equal(f"{job}: {name}", results[name], results["jaxcond"], tolerance)
    for number in range(rounds):
        for name, contender in entrants.items():
            if first[name] > 3 * MAX_SECONDS and contender.scratch is None and name != "jaxcond":
                contender.times = [first[name]]  # too slow to repeat, and it compiled nothing
            elif number == 0 or sum(contender.times) < MAX_SECONDS:
                contender.time()
    medians = {name: statistics.median(each.times) for name, each in entrants.items()}
    best = min(peers, key=medians.get)
    pair = "jaxcond", best
    scratch = (entrants[name].scratch for name in pair)
    cells = [
        job,
        duration(medians["jaxcond"]),
        best,
        duration(medians[best]),
        f"{medians[best] / medians['jaxcond']:.1f}×",
        " / ".join(f"{first[name]:.1f}" for name in pair),
        " / ".join("–" if size is None else f"{size / 1e6:.0f}" for size in scratch),
    ]
    notes = [f"{name} {duration(medians[name])}" for name in peers if name != best]
    notes += [f"{name}: {describe(result)}" for name, result in results.items() if describe]
    notes += [f"{bytes_moved / medians['jaxcond'] / 1e9:.1f} GB/s"] if bytes_moved else []
    print("| " + " | ".join(cells) + " | " + "; ".join(notes), flush=True)


def duration(seconds):
    for unit, name in (1, "s"), (1e-3, "ms"):
        if seconds >= unit:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds * 1e6:.3g} µs"


def random_cov(rng, size, batch=()):
    factor = rng.normal(size=(*batch, size, size))
    return factor @ factor.swapaxes(-1, -2) / size + 0.5 * np.eye(size)
