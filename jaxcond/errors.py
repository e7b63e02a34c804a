"""The error rules, written once: raise on concrete arrays, give NaN under a transform."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jaxtyping import Array, Bool

from jaxcond.branching import largest
from jaxcond.module import Module

_reports: contextvars.ContextVar[list[tuple[str, Array]]] = contextvars.ContextVar("reports")
_first_attempt = contextvars.ContextVar("first_attempt", default=False)
_DOUBT = "A matrix needs the careful path."
# Its result is a tracer exactly when the caller is being compiled.
_probe = jax.jit(lambda: 0)


class _Verdict(Module):
    """For each check, zero or else its first bad batch member, counted from the end."""

    failure: Array
    checks: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)


def is_traced(*trees: Any) -> bool:
    """Return whether any leaf belongs to a JAX transform."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager(*trees: Any) -> bool:
    """Return whether computations on these arguments give concrete arrays."""
    return not is_traced(trees) and not is_traced(_probe())


def report(bad: Bool[Array, "*batch"], message: str) -> Bool[Array, "*batch"]:
    """Record `message` for the bad batch members, and return `bad` for `poison`.

    Call it from a `checked` function, outside any loop, branch or inner transform.
    """
    _reports.get().append((message, bad))
    return bad


def poison(value: Array, bad: Bool[Array, "*batch"], core_ndim: int = 0) -> Array:
    """Turn the bad batch members into NaN. Multiplying makes their gradients NaN too."""
    # The extra axis is for `jax.vmap`, which cannot map a scalar `where` over explicit mesh axes.
    factor = jnp.where(jnp.expand_dims(bad, -1), jnp.nan, 1).astype(value.dtype)
    factor = factor.reshape(factor.shape[:-1] + (1,) * core_ndim)
    return jnp.multiply(*jnp.broadcast_arrays(value, factor))


@contextlib.contextmanager
def collecting() -> Iterator[list[tuple[str, Array]]]:
    """Gather what is reported. Code that ignores the list gets NaN for bad values, and no error."""
    reports: list[tuple[str, Array]] = []
    token = _reports.set(reports)
    try:
        yield reports
    finally:
        _reports.reset(token)


def is_first_attempt() -> bool:
    """Return whether `report_doubt` will bring a second, careful attempt."""
    return _first_attempt.get()


def report_doubt(doubtful: Bool[Array, "*batch"]) -> None:
    if is_first_attempt():
        report(doubtful, _DOUBT)


def checked(function: Callable[..., Any], static: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Jit `function` and act on what it reports. `static` names its static keyword arguments.

    An eager call first tries a version without the code for singular matrices, which would take
    most of the compile time and is seldom needed.
    """

    def attempt(
        *args: Any, eager: bool, first_attempt: bool, **kwargs: Any
    ) -> tuple[Any, _Verdict]:
        token = _first_attempt.set(first_attempt)
        try:
            with collecting() as reports, _mesh_of(args):
                return function(*args, **kwargs), _verdict(reports, checkable=not eager)
        finally:
            _first_attempt.reset(token)

    attempt.__name__ = function.__name__  # names it in profiles and logs
    compiled = jax.jit(attempt, static_argnames=(*static, "eager", "first_attempt"))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        eager = is_eager(args)
        result, verdict = compiled(*args, eager=eager, first_attempt=eager, **kwargs)
        if not eager or not verdict.checks or is_traced(verdict.failure):
            return result
        if not np.asarray(verdict.failure).any():
            return result
        if any(message == _DOUBT for message, _ in verdict.checks):
            result, verdict = compiled(*args, eager=True, first_attempt=False, **kwargs)
        _raise_failure(verdict)
        return result

    return call


def _mesh_of(args: Any) -> Any:
    """JAX needs an active mesh to combine new arrays with those on explicit axes."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    active = jax.sharding.get_abstract_mesh()
    found = (mesh for mesh in meshes if mesh.explicit_axes and active.empty)
    return jax.sharding.use_abstract_mesh(next(found, active))


def _verdict(reports: list[tuple[str, Array]], checkable: bool) -> _Verdict:
    reports = [(message, bad) for message, bad in reports if bad.size]
    failures = jnp.zeros(len(reports), jnp.int32)
    for number, (message, bad) in enumerate(reports):
        # Plain arithmetic, since `where` refuses some mixtures of sharded and shared operands.
        countdown = bad.size - jax.lax.iota(jnp.int32, bad.size).reshape(bad.shape)
        failure = jnp.max(bad.astype(jnp.int32) * countdown)
        failures += failure * np.eye(len(reports), dtype=np.int32)[number]
        if checkable:  # even an idle check puts a call on JAX's slow path of dispatch
            # checkify cannot map a check over an explicit mesh axis.
            explicit = jax.sharding.get_abstract_mesh().explicit_axes
            checkify.debug_check((largest(failure) if explicit else failure) == 0, message)
    return _Verdict(failures, tuple((message, bad.shape) for message, bad in reports))


def _raise_failure(verdict: _Verdict) -> None:
    for failure, (message, shape) in zip(
        np.asarray(verdict.failure).tolist(), verdict.checks, strict=True
    ):
        if failure:
            member = [int(index) for index in np.unravel_index(math.prod(shape) - failure, shape)]
            raise ValueError(
                f"{message} First seen in batch member {member}." if shape else message
            )
