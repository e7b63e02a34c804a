"""The base of the library's pytrees."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
from jaxtyping import Array, Bool, PyTree

from jaxcond.boundary.padding import rearranged
from jaxcond.boundary.status import OK, Status, failed
from jaxcond.boundary.storage import storable
from jaxcond.boundary.views import with_unseen_arrays
from jaxcond.branching import nan_where


class _Storable(type(eqx.Module)):  # type: ignore[misc]
    def __init__(cls, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        storable(cls)


class Module(eqx.Module, metaclass=_Storable):
    """An Equinox module that can be stored and exported, and that `public` can check and spoil."""

    # Equinox builds a pytree for every method call, which takes longer than a small eager call.
    __getattribute__ = object.__getattribute__

    def check(self) -> Status:
        """Return the faults that show on its face. `public` asks this of every argument."""
        return OK

    def spoilt(self, status: Status) -> Self:
        """Return it with NaN in the members that failed, as a core's result under a transform."""
        return spoilt(self, failed(status))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return ()

    def with_members(self, change: Callable[[Array, int], Array]) -> Self:
        """Apply `change(array, the number of axes after its batch axes)` to the batched arrays."""
        return self

    def numbered(self, labels: Any) -> Self:
        """Return it with positions among the `Labels` wherever it, or a part, names a column."""
        return self.with_parts_changed(lambda part: part.numbered(labels))

    def with_parts_changed(self, change: Callable[[Any], Any]) -> Self:
        """Apply `change` to each outermost module in its fields, in the order of their leaves."""

        def is_part(node: object) -> bool:
            return node is not self and isinstance(node, Module)

        return jax.tree.map(lambda x: change(x) if is_part(x) else x, self, is_leaf=is_part)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Open a pickle. A field that is newer than the pickle gets its default."""
        for field in dataclasses.fields(self):
            if (value := fields.get(field.name, field.default)) is not dataclasses.MISSING:
                object.__setattr__(self, field.name, value)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with other values in some fields, which are not converted or checked."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **fields)
        return copy


class Stored(Module):
    """State that stays on the device in the working dtype, whatever the dtype of its data."""

    data_dtype: str = eqx.field(static=True, default="float64", kw_only=True)

    @property
    @abc.abstractmethod
    def anchor(self) -> Array:
        """A matrix that every result depends on. It shows the dtype, the device and any stack."""

    def spoilt(self, status: Status) -> Self:
        anchor = nan_where(failed(status), self.anchor)
        return jax.tree.map(lambda leaf: anchor if leaf is self.anchor else leaf, self)

    def kept[T](self, tree: T) -> T:
        """Return a copy of `tree` with its floats in the anchor's dtype, and on its device."""

        def keep(xp: Any, leaf: Array) -> Array:
            return xp.array(leaf, self.anchor.dtype)

        # A host array would not say where it belongs.
        near = self.anchor if isinstance(self.anchor, jax.Array) else jax.numpy.empty(0)
        return jax.tree.map(lambda x: rearranged(keep, x, near=near) if is_float(x) else x, tree)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        if "data_dtype" not in fields:  # format 1, whose arrays are on the host
            vars(self).update(self.kept(vars(self)), data_dtype=self.anchor.dtype.name)


def stackable[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Map a function over a `Stored` argument that `vmap` or `scan` has stacked."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        stored = (x for x in (*args, *kwargs.values()) if isinstance(x, Stored))
        if (stack := next((x for x in stored if x.anchor.ndim > 2), None)) is None:
            return function(*args, **kwargs)

        def on_member(member: Stored) -> T:
            named = {name: member if x is stack else x for name, x in kwargs.items()}
            return call(*(member if x is stack else x for x in args), **named)

        return jax.vmap(on_member)(stack)

    return call


class Function(Module):
    """A pytree that holds more than numbers, split so that it can pass through `jax.jit`."""

    numbers: PyTree
    rest: tuple[tuple[Any, ...], Any] = eqx.field(static=True)

    def whole(self) -> Callable[..., Any]:
        leaves, tree = self.rest
        return eqx.combine(self.numbers, tree.unflatten(leaves))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return with_unseen_arrays(self.whole())(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "rest" not in vars(self):
            raise AttributeError(name)
        return getattr(self.whole(), name)


def with_numeric_leaves(tree: PyTree) -> PyTree:
    """Return the pytree, as a `Function` if any of its leaves is not an array or a float."""
    numbers, rest = eqx.partition(tree, lambda x: eqx.is_array(x) or isinstance(x, float))
    leaves, structure = jax.tree.flatten(rest)
    return Function(numbers, (tuple(leaves), structure)) if leaves else tree


def traceable[T](tree: T) -> T:
    """Wrap each innermost part that JAX could not trace, such as a network's activation."""

    def wrap(part: Any) -> Any:
        if isinstance(part, Module) or not (callable(part) or isinstance(part, eqx.Module)):
            return part
        return with_numeric_leaves(traceable(part) if isinstance(part, eqx.Module) else part)

    return jax.tree.map(wrap, tree, is_leaf=lambda x: x is not tree and isinstance(x, eqx.Module))


def is_float(leaf: object) -> bool:
    return isinstance(leaf, float) or eqx.is_inexact_array(leaf)


def spoilt(tree: PyTree, bad: Bool[Array, "*batch"], core_ndim: int = 0) -> PyTree:
    """Turn the bad members of every floating-point leaf into NaN."""
    return jax.tree.map(lambda x: nan_where(bad, x, core_ndim) if is_float(x) else x, tree)
