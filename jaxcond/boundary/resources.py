"""Keep a process alive: refuse what cannot fit in memory, and let go of old compiled programs."""

import contextlib
import math
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import psutil
from jaxtyping import Array

# A program is measured if its largest array takes over this share of the memory, which costs a
# second compilation. No core holds as many such arrays at once as would fill it.
MEASURED_SHARE = 1 / 16
# Compiled programs are dropped when the process has this share of the memory maps that it may.
MAX_SHARE_OF_MAPS = 0.6
CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def memory() -> int:
    """Return the bytes that the default device has, within any cap on the process."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [psutil.virtual_memory().total, *map(_number_in, CONTAINER_LIMITS)]
    if hasattr(psutil, "RLIMIT_AS") and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(cap - psutil.Process().memory_info().vms)
    return min(limit for limit in limits if limit is not None)


def check_fits(needed: int) -> None:
    """Refuse a call that needs more bytes than all the devices have."""
    if needed > (available := _total_memory()):
        raise ValueError(
            f"This call needs {needed / 1e9:.3g} GB, and there are {available / 1e9:.3g} GB. "
            "Work on fewer rows at a time. For a prediction at many points, `.variance`, "
            "`marginal` and `sample_paths` do not build the whole covariance."
        )


def within_memory(function: Callable[..., Any], *arrays: Array) -> Any:
    """Return `function(*arrays)`, while it is being traced and so before anything is allocated."""
    program = jax.jit(function, inline=True)
    results = (name.aval for step in program.trace(*arrays).jaxpr.eqns for name in step.outvars)
    largest = max((math.prod(x.shape) * x.dtype.itemsize for x in results), default=0)
    if largest > MEASURED_SHARE * _total_memory():
        check_fits(
            sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(program.eval_shape(*arrays)))
        )
        sizes: Any = program.lower(*map(jax.typeof, arrays)).compile().memory_analysis()
        check_fits(sizes.temp_size_in_bytes + sizes.output_size_in_bytes)
    return program(*arrays)


def make_room_for_a_program() -> None:
    """Each program for a CPU holds up to hundreds of memory maps, and Linux ends at its limit."""
    if limit := _number_in("/proc/sys/vm/max_map_count"):
        used = pathlib.Path("/proc/self/maps").read_bytes().count(b"\n")
        if used > MAX_SHARE_OF_MAPS * limit:
            jax.clear_caches()


def _total_memory() -> int:
    on_host = jax.default_backend() == "cpu"  # whose devices share one memory
    return memory() * (jax.process_count() if on_host else jax.device_count())


def _number_in(path: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int(pathlib.Path(path).read_text())
    return None
