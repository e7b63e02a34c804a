"""A model's parameters as a reader wants them: by column name, and with times as times."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcond.boundary import dates
from jaxcond.boundary.labels import Labels, labels_of
from jaxcond.boundary.module import is_float
from jaxcond.fitting.scales import role_of, roles
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.gp.model import GP
from jaxcond.parameters import Parameter, parameters

MAX_ENTRIES_IN_A_ROW, MAX_ROWS = 12, 30
Row = tuple[str, str]


def parameter_rows(model: Any) -> Iterator[Row]:
    """Yield a name and a value for each parameter, or for each of its columns."""
    labels = labels_of(model)
    if labels and isinstance(model, Gaussian):
        yield from _limited(list(_coordinate_rows(model, labels)))
        return
    for parameter in (p for p in parameters(model) if is_float(p.value)):
        columns, values = columns_of(parameter, model), np.ravel(parameter.value)
        kinds = _kinds(columns) if parameter.units in ("input", "origin") else [dates.NUMBER]
        if columns and columns.names and len(columns.names) == len(values) > 1:
            pairs = zip(
                entry_names(parameter, model), values, np.resize(kinds, len(values)), strict=True
            )
            yield from _limited([(name, _shown(x, kind, parameter)) for name, x, kind in pairs])
        elif len(values) > MAX_ENTRIES_IN_A_ROW or np.ndim(parameter.value) > 1:
            yield parameter.path, f"an array of shape {np.shape(parameter.value)}"
        else:
            kinds = kinds if len(kinds) == len(values) or len(set(kinds)) == 1 else [dates.NUMBER]
            shown = zip(values, np.resize(kinds, len(values)), strict=True)
            yield parameter.path, "  ".join(_shown(x, kind, parameter) for x, kind in shown)


def columns_of(parameter: Parameter, gp: Any) -> Labels | None:
    """Return the labels of the columns that a kernel's own parameter acts on."""
    if not isinstance(gp, GP) or not (labels := labels_of(gp)):
        return None
    everything = np.arange(len(labels.names or labels.kinds or ()))
    role = role_of(parameter, list(roles(gp.kernel.numbered(labels), everything, set())))
    is_own = role and "." not in parameter.path.removeprefix(f"{role.path}.")
    return labels.part(role.columns.tolist()) if role and is_own else None


def entry_names(parameter: Parameter, gp: GP) -> list[str]:
    """Return what to call each entry of a parameter."""
    size, columns = np.size(parameter.value), columns_of(parameter, gp)
    names = columns.names if columns and len(columns.names or ()) == size else None
    return [parameter.path + f"[{name}]" * (size > 1) for name in names or range(size)]


def _coordinate_rows(gaussian: Gaussian, labels: Labels) -> Iterator[Row]:
    means, deviations = np.asarray(gaussian.mean), np.sqrt(gaussian.variance)
    kinds = np.resize(_kinds(labels), len(means))
    for at, name in enumerate(labels.names or range(len(means))):
        mean, deviation = dates.describe(means[at], kinds[at]), _length(deviations[at], kinds[at])
        yield str(name), f"mean {mean}, sd {deviation}"


def _kinds(labels: Labels | None) -> list[str]:
    return list(labels.kinds) if labels and labels.kinds else [dates.NUMBER]


def _shown(value: float, kind: str, parameter: Parameter) -> str:
    return dates.describe(value, kind) if parameter.units == "origin" else _length(value, kind)


def _length(value: float, kind: str) -> str:
    return dates.describe(value, dates.DURATION if kind in dates.DATES else kind)


def _limited(rows: list[Row]) -> list[Row]:
    return (
        rows
        if len(rows) <= MAX_ROWS
        else [*rows[:MAX_ROWS], ("...", f"{len(rows) - MAX_ROWS} more")]
    )
