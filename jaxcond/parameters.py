"""Hyperparameters are plain leaves. Their field says whether they are positive, and their units."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxcond.errors import report
from jaxcond.inputs import as_parameter, is_float

Units = Literal["input", "variance", "target", "location"] | None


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
            multiplies the whole kernel, or `None`. `fit` takes its starting values from the data
            in those units.
    """
    metadata = {"positive": True, "units": units}
    return eqx.field(default=default, converter=as_parameter, metadata=metadata)


def parameters(model: Any) -> list[Parameter]:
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


def unconstrain(model: Any) -> Any:
    """Replace the positive parameters by their logarithms, for an optimiser of your own."""
    return _map_positive(jnp.log, model)


def constrain(model: Any) -> Any:
    """Undo `unconstrain`."""
    return _map_positive(jnp.exp, model)


def report_parameters(model: Any) -> Any:
    """Report parameters that are outside their range, and return whether there are any."""
    flags = []
    for path, value, is_positive, units, _ in parameters(model):
        if not is_float(value):
            continue
        good, need = jnp.isfinite(value), "finite"
        if is_positive and units == "variance":
            good, need = good & (value >= 0), "finite and not negative"
        elif is_positive:
            good, need = good & (value > 0), "finite and positive"
        flags.append(report(~good.all(), f"`{path}` must be {need}."))
    return functools.reduce(jnp.logical_or, flags, jnp.array(False))


def _map_positive(function: Any, model: Any) -> Any:
    leaves = [function(p.value) if p.positive else p.value for p in parameters(model)]
    return jax.tree.unflatten(jax.tree.structure(model), leaves)
