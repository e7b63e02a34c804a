"""Hyperparameters are plain leaves. Their field says whether they are positive, and their units."""

import dataclasses
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxcond.boundary import OK, Status, check
from jaxcond.boundary.inputs import as_parameter
from jaxcond.boundary.module import is_float
from jaxcond.boundary.tables import names_of

Units = Literal["input", "variance", "shape", "target", "location", "origin"] | None


class Parameter(NamedTuple):
    """A leaf of a model, and what its field declares."""

    path: str
    value: Any
    positive: bool
    units: Units
    owner: Any  # the module that has the field


def positive(default: Any = 1.0, units: Units = None) -> Any:
    """Declare a field that `fit` keeps positive.

    Args:
        default: The field's default value.
        units: `"input"` for a distance along the input columns, `"variance"` for a factor that
            multiplies the whole kernel, or `"shape"` for a number without units. `fit` takes its
            starting values from the data in those units. With `None` it measures how the field
            acts on the kernel.
    """
    metadata = {"positive": True, "units": units}
    converter = _as_lengths if units == "input" else as_parameter
    return eqx.field(default=default, converter=converter, metadata=metadata)


class ByColumn(NamedTuple):
    """A dict or a Series of lengths, which a kernel matches to its columns when it is built."""

    lengths: Any


def _as_lengths(value: Any) -> Any:
    names = names_of(value)
    is_named = names and all(isinstance(name, str) for name in names)
    return ByColumn(value) if is_named else as_parameter(value)


def parameters(model: PyTree) -> list[Parameter]:
    """Describe each leaf of `model`, in the order of `jax.tree.leaves`."""
    found = []
    for keys, value in jax.tree.leaves_with_path(model):
        node, owner, metadata = model, None, dict[str, Any]()
        for key in keys:
            if isinstance(node, tuple | list) and isinstance(key, jax.tree_util.SequenceKey):
                node = node[key.idx]
                continue
            if not isinstance(node, eqx.Module):
                owner, metadata = None, {}
                break
            field = next(field for field in dataclasses.fields(node) if field.name == key.name)
            owner, node = node, getattr(node, key.name)
            metadata = metadata if field.metadata.get("inherit") else dict(field.metadata)
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        found.append(Parameter(path, value, "positive" in metadata, metadata.get("units"), owner))
    return found


def unconstrain[T](model: T) -> T:
    """Replace the positive parameters by their logarithms, for an optimiser of your own."""
    return _map_positive("log", model)


def constrain[T](model: T) -> T:
    """Undo `unconstrain`."""
    return _map_positive("exp", model)


def check_parameters(model: PyTree) -> Status:
    """Check that each parameter lies in its range."""
    status = OK
    for path, value, is_positive, units, _ in parameters(model):
        if not is_float(value):
            continue
        good, need = jnp.isfinite(value), "finite"
        if is_positive and units == "variance":
            good, need = good & (value >= 0), "finite and not negative"
        elif is_positive:
            good, need = good & (value > 0), "finite and positive"
        status += check(~good.all(), f"`{path}` must be {need}.")
    return status


@np.errstate(divide="ignore")  # a variance may be zero
def _map_positive[T](function: str, model: T) -> T:
    def apply(value: Array) -> Array:
        on_host = not (isinstance(value, jax.Array) or jax.enable_x64.value)
        return getattr(np if on_host else jnp, function)(value)

    leaves = [apply(p.value) if p.positive else p.value for p in parameters(model)]
    return jax.tree.unflatten(jax.tree.structure(model), leaves)
