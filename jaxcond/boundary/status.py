"""What a core found wrong with its input, as data, and the error or the NaN that follows."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree


class Check(NamedTuple):
    """A fault, and the batch members that have it."""

    bad: Bool[Array, "*batch"]
    message: str
    # Whether a resulting covariance is spoilt too. Bad data spoil only the mean, so that a
    # covariance which many rows share stays shared.
    whole: bool


Status = tuple[Check, ...]  # joined with `+`, causes before their consequences
type Checked[T] = tuple[T, Status]
Flags = dict[tuple[int, str], Array]
OK: Status = ()

# These settings are part of `jax.jit`'s cache key, so each value gets its own compiled code.
explaining = jax.make_user_context(False)
# Set while tracing an eager call that will be repeated if it fails. Its core may then flag a nearly
# singular matrix instead of dealing with it, which saves most of the compile time.
will_retry = jax.make_user_context(False)

_explained: list[ValueError] = []
_one_at_a_time = threading.RLock()
_probe = jax.jit(lambda: 0)  # its result is a tracer exactly when the caller is being compiled


def is_traced(*trees: PyTree) -> bool:
    """Return whether any leaf belongs to a JAX transform."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager(*trees: PyTree) -> bool:
    """Return whether computations on these arguments give concrete arrays."""
    return not is_traced(trees) and not is_traced(_probe())


def check(bad: Bool[Array, "*batch"], message: str, whole: bool = False) -> Status:
    """Return the status in which the `bad` members fail, with a cause and remedy in `message`."""
    return (Check(bad, message, whole),)


def failed(status: Status) -> Bool[Array, "*batch"]:
    """Return which members fail any check."""
    return functools.reduce(jnp.logical_or, [each.bad for each in status] or [jnp.array(False)])


def as_flags(status: Status) -> Flags:
    """Return the status as a pytree, which can leave compiled code."""
    return {(number, each.message): jnp.asarray(each.bad) for number, each in enumerate(status)}


def first_error(flags: Flags) -> ValueError | None:
    """Return the error for the first check that failed."""
    for (_, message), bad in sorted(jax.device_get(flags).items()):
        if bad.any():
            member = [int(index) for index in np.unravel_index(bad.argmax(), bad.shape)]
            return ValueError(message + f" First seen in batch member {member}." * bool(member))
    return None


def explain[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Return a function that raises the `ValueError` behind a NaN which `function` would give.

    `function` may hold any transforms, and is compiled again with its checks reporting to the
    host. Call the result outside `jit`, `vmap` and `grad`.
    """

    @functools.wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_eager(args, kwargs):
            raise TypeError("`explain` must be outermost: write `explain(jax.jit(f))`.")
        with _one_at_a_time, explaining(True):
            _explained.clear()
            try:
                return jax.block_until_ready(function(*args, **kwargs))
            finally:  # the first fault is also the cause of any later exception
                if _explained:
                    raise _explained[0]

    return explained


def reported(status: Status) -> Status:
    """Pass the flags through the host, for `explain`. Later code waits for them, so order holds."""

    def record(flags: Flags) -> Flags:
        if error := first_error(flags):
            _explained.append(error)
        return flags

    flags = jax.pure_callback(
        record, as_flags(status), as_flags(status), vmap_method="broadcast_all"
    )
    return tuple(each._replace(bad=flags[at, each.message]) for at, each in enumerate(status))
