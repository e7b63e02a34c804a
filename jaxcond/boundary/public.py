"""The decorator that makes a core public."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxcond.boundary.batches import Resizing
from jaxcond.boundary.module import Module, Stored, spoilt
from jaxcond.boundary.padding import unpadded
from jaxcond.boundary.platform import platform_of, shaped_for
from jaxcond.boundary.precision import Dtypes, cast
from jaxcond.boundary.resources import make_room_for_a_program, within_memory
from jaxcond.boundary.sealed import Seal, sealed
from jaxcond.boundary.status import (
    Checked,
    as_flags,
    explaining,
    failed,
    first_error,
    is_eager,
    is_traced,
    reported,
    will_retry,
)
from jaxcond.boundary.views import unseen

_NUMBERS = jax.Array, np.ndarray, np.generic, float
# An eager call is "quick", and then "careful" if a check fails. A traced one is "wide" if it needs
# float64 in a program that has none.
Mode = Literal["quick", "careful", "traced", "wide"]
# A call's arguments with their columns in order, and what puts labels on its result, if anything.
Matched = tuple[tuple[Any, ...], Callable[[Any], Any] | None]


class _Call(NamedTuple):
    """Everything about a call but its arrays. Each distinct one is compiled once."""

    tree: Any
    constants: tuple[Any, ...]  # the leaves that are not arrays or floats, with None for those
    dtypes: Dtypes
    platform: str | None  # None if the call is traced, and so may be lowered for any

    def arguments(self, arrays: tuple[Array, ...]) -> tuple[PyTree, ...]:
        numbers = iter(cast(arrays, self.dtypes.working))
        return self.tree.unflatten(next(numbers) if x is None else x for x in self.constants)


def public[T](
    core_ndim: int = 0,
    process: bool = False,
    pad: Callable[[Any], Any] | None = None,
    match: Callable[..., Matched] | None = None,
) -> Callable[[Callable[..., Checked[T]]], Callable[..., T]]:
    """Turn a core, a function of arrays that returns a value and a status, into a public function.

    An argument of type `Annotated[kind, reader]` is first converted by `reader(value, name, like)`,
    where `like` is the first array of the call. A number after the reader says how many axes follow
    the argument's batch axes, which an eager call of the algebra pads.

    The core is jitted, with arrays and floats cast to one dtype and all else static. If a check
    fails, a call on concrete arrays raises its message, and under a transform the bad members
    become NaN.

    Args:
        core_ndim: How many axes of each resulting array follow its batch axes.
        process: Whether the precision is that of Gaussian processes, or else that of the algebra.
        pad: Adds rows to the last argument of an eager call. They are cut from resulting arrays.
        match: Sees the arguments before they are read, to match labelled ones by name.
    """

    def decorate(core: Callable[..., Checked[T]]) -> Callable[..., T]:
        signature, defaults = inspect.signature(core), core.__defaults__ or ()
        notes = {name: _notes(each.annotation) for name, each in signature.parameters.items()}
        readers = {name: reader for name, (reader, _) in notes.items()}
        core_ndims = [ndim for _, ndim in notes.values()]

        def run(call: _Call, mode: Mode, *arrays: Array) -> Any:
            make_room_for_a_program()
            return _run(core, core_ndim, call, mode, *arrays)

        run.__name__ = core.__name__  # names it in profiles and logs
        compiled = jax.jit(run, static_argnums=(0, 1))

        def padded_call(arguments: list[PyTree]) -> Any:
            if pad is not None:
                value = _call(compiled, process, [*arguments[:-1], pad(arguments[-1])])
                count = len(jax.tree.leaves(arguments[-1])[0])
                return value if isinstance(value, Stored) else unpadded(value, count)
            if process or not (padding := Resizing.padding(arguments, core_ndims)):
                return _call(compiled, process, arguments)
            try:
                pairs = zip(arguments, core_ndims, strict=True)
                value = _call(compiled, process, [padding.applied(*pair) for pair in pairs])
            except ValueError:  # if a shape is wrong, raise with the shapes that the caller gave
                _call(compiled.eval_shape, process, arguments, traced=True)
                raise
            return Resizing(padding.new, padding.old).applied(value, core_ndim)

        @functools.wraps(core)
        def function(*args: Any, **kwargs: Any) -> Any:
            if kwargs or not len(readers) - len(defaults) <= len(args) <= len(readers):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                args = bound.args
            args += defaults[len(args) + len(defaults) - len(readers) :]
            # Python numbers have to reach the device and a status the host, even under a guard.
            with (
                jax.transfer_guard_host_to_device("allow"),
                jax.transfer_guard_device_to_host("allow"),
            ):
                args, label = match(*args) if match else (args, None)
                value = padded_call(_read(readers, args))
                return label(value) if label else value

        return function

    return decorate


def _notes(annotation: Any) -> tuple[Callable[..., Any] | None, int | None]:
    """Return an argument's reader, and the number of axes after its batch axes."""
    notes: Any = annotation.__metadata__ if typing.get_origin(annotation) is Annotated else ()
    return notes[0] if notes else None, notes[1] if len(notes) > 1 else None


def _read(readers: dict[str, Any], args: tuple[Any, ...]) -> list[PyTree]:
    arguments: list[PyTree] = []
    like = None
    for (name, reader), value in zip(readers.items(), args, strict=True):
        arguments.append(value if reader is None else reader(value, name, like))
        if reader and like is None:
            like = next(iter(jax.tree.leaves(arguments[-1])), None)
    return arguments


def _call(compiled: Any, process: bool, arguments: list[PyTree], traced: bool = False) -> Any:
    leaves, tree = jax.tree.flatten(arguments)
    constants = tuple([None if isinstance(x, _NUMBERS) else x for x in leaves])
    arrays = [x for x, constant in zip(leaves, constants, strict=True) if constant is None]
    eager = not traced and is_eager(arrays)
    dtypes = Dtypes.of_process(arguments, eager) if process else Dtypes.of_algebra(arrays, eager)
    caller_has_x64 = jax.enable_x64.value
    arrays = arrays if dtypes.x64 == caller_has_x64 else list(map(unseen, arrays))
    with jax.enable_x64(dtypes.x64), dtypes.device():
        call = _Call(tree, constants, dtypes, platform_of(arrays) if eager else None)
        if not eager:
            return compiled(call, "traced" if caller_has_x64 == dtypes.x64 else "wide", *arrays)
        with jax.debug_nans(False):  # bad input raises below, with its cause
            value, any_failed = compiled(call, "quick", *arrays)
            traced = is_traced(value, any_failed)  # a function in the model closes over a tracer
            if not traced and any_failed.block_until_ready().item():
                value, flags = compiled(call, "careful", *arrays)
                if error := first_error(flags):
                    raise error
    return _call(compiled, process, arguments, traced) if traced else dtypes.delivered(value)


def _run(
    core: Callable[..., Checked[Any]], core_ndim: int, call: _Call, mode: Mode, *arrays: Array
) -> Any:
    def evaluate(*arrays: Array) -> Any:
        arguments = call.arguments(arrays)
        with will_retry(mode == "quick"), explaining(False):
            before = sum((x.check() for x in arguments if isinstance(x, Module)), ())
            value, status = core(*arguments)
        status = before + status
        if mode == "quick":
            return _rounded(value, call.dtypes), failed(status).any()
        if mode == "careful":
            return _rounded(value, call.dtypes), as_flags(status)
        status = reported(status) if explaining.value and status else status
        if isinstance(value, Module):
            return _rounded(value.spoilt(status), call.dtypes)
        return _rounded(spoilt(value, failed(status), core_ndim), call.dtypes)

    seal = Seal(jax.enable_x64.value, lasting=mode == "wide")
    with _mesh_of(arrays), seal.entered(), shaped_for(call.platform):
        if mode in ("quick", "careful"):
            return within_memory(evaluate, *arrays)
        # With x64 off, a float64 array such as a posterior's cannot enter a float32 program.
        arrays = arrays if seal.x64 else cast(arrays, call.dtypes.working)
        return sealed(seal, jax.jit(evaluate), *arrays)


def _rounded[T](value: T, dtypes: Dtypes) -> T:
    if isinstance(value, Stored):
        return value.replace(data_dtype=dtypes.result.name)
    return cast(value, dtypes.result)


def _mesh_of(arrays: tuple[Array, ...]) -> Any:
    """JAX needs an active mesh to combine new arrays with those on explicit axes."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    active = jax.sharding.get_abstract_mesh()
    found = (mesh for mesh in meshes if mesh.explicit_axes and active.empty)
    return jax.sharding.use_abstract_mesh(next(found, active))
