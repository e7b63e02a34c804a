"""Read host data: arrays, lists, and the frames and series of any library that narwhals knows."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_index

from jaxcond.boundary import dates

Names = tuple[Hashable, ...]
# Asking narwhals about these would take a good part of a small call.
_UNLABELLED = np.ndarray, jax.Array, list, float, int, type(None)


class Table(NamedTuple):
    """Numbers or flags, and what they were before: one kind, or one for each of the last axis."""

    values: Any
    kinds: str | tuple[str, ...] = dates.NUMBER


def names_of(data: Any) -> Names | None:
    """Return the labels of the last axis: a frame's columns, a series' index, or a dict's keys."""
    if isinstance(data, _UNLABELLED):
        return None
    if isinstance(data, Mapping):
        return tuple(data)
    if is_frame(data):
        return tuple(data.columns if is_pandas_like_dataframe(data) else _opened(data).columns)
    return None if (index := index_of(data)) is None else tuple(index)


def is_frame(data: Any) -> bool:
    return not isinstance(data, _UNLABELLED) and nw.dependencies.is_into_dataframe(data)


def index_of(data: Any) -> Any:
    """Return the labels of the rows, which only pandas has."""
    return nw.maybe_get_index(_opened(data)) if is_frame(data) or _is_series(data) else None


def check_same_rows(**arguments: Any) -> None:
    """Refuse arguments whose rows have the same labels in different orders.

    Aligning them would be wrong as often, such as after `reset_index` on one of them.
    """
    found = {name: x if is_pandas_like_index(x) else index_of(x) for name, x in arguments.items()}
    labelled = [(name, index) for name, index in found.items() if index is not None]
    for (first, index), (name, other) in itertools.combinations(labelled, 2):
        if len(other) == len(index) and not other.equals(index) and set(other) == set(index):
            raise ValueError(
                f"The index of `{name}` is that of `{first}` in another order. Align the two with "
                f"`{name}.loc[{first}.index]`, or pass `{name}.to_numpy()` to go by position."
            )


def read_table(data: Any, name: str, order: Sequence[int] | None = None) -> Table:
    """Return a NumPy array with NaN for gaps. `order` picks columns, or a series' entries."""
    if is_frame(data):
        return _read_frame(data, name, order)
    data = data.to_series() if is_pandas_like_index(data) else data
    if _is_series(data):
        series = _opened(data)
        return _read_series(series if order is None else series[list(order)], name)
    parts = data if isinstance(data, list | tuple) else [data]
    library: Any = np.ma if any(map(np.ma.isMaskedArray, parts)) else np
    try:
        return _read_array(library.asarray(data), name)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"`{name}` must be a rectangular array of numbers: {error}") from error


def common_kind(kinds: str | Sequence[str | None], name: str) -> str:
    """Return the kind of a column whose entries have these."""
    found = {kinds} if isinstance(kinds, str) else {kind for kind in kinds if kind}
    if dates.clash(*found):
        raise ValueError(f"`{name}` mixes {' and '.join(sorted(found))}.")
    return max(found - {dates.NUMBER}, default=dates.NUMBER)


def _is_series(data: Any) -> bool:
    return not isinstance(data, _UNLABELLED) and nw.dependencies.is_into_series(data)


def _opened(data: Any) -> Any:
    if is_pandas_like_dataframe(data):  # pandas alone has names that repeat, or are not strings
        data = data.set_axis([str(number) for number in range(data.shape[1])], axis=1)
    return nw.from_native(data, eager_only=True, allow_series=True)


def _read_frame(data: Any, name: str, order: Sequence[int] | None) -> Table:
    frame = _opened(data) if order is None else _opened(data)[:, list(order)]
    if all(dtype.is_float() or dtype.is_integer() for dtype in frame.schema.dtypes()):
        return read_table(frame.to_numpy(), name)
    names = names_of(data) or ()
    pairs = zip(frame.iter_columns(), order or range(len(names)), strict=True)
    columns = [_read_series(series, str(names[at])) for series, at in pairs]
    kinds = tuple(common_kind(column.kinds, name) for column in columns)
    return Table(np.column_stack([column.values for column in columns]), kinds)


def _read_series(series: Any, name: str) -> Table:
    table = read_table(series.to_numpy(), name)  # times come in UTC, and without their zone
    is_date = series.dtype == nw.Datetime
    return table._replace(kinds=dates.zone_kind(series.dtype.time_zone)) if is_date else table


def _read_array(array: np.ndarray, name: str) -> Table:
    if np.ma.isMaskedArray(array):
        if not np.ma.is_masked(array):
            return _read_array(np.ma.getdata(array), name)
        if array.dtype.kind in "biuf":
            return Table(np.ma.filled(array.astype(np.result_type(array, np.float32)), np.nan))
        gap = np.array(None, array.dtype if array.dtype.kind in "Mm" else object)
        return _read_array(np.where(np.ma.getmaskarray(array), gap, np.ma.getdata(array)), name)
    if array.dtype.kind in "Mm":
        return Table(*dates.as_seconds(array, name))
    if array.dtype.kind not in "OUS":
        return Table(array)
    if all(isinstance(entry, bool | np.bool_) for entry in array.flat):
        return Table(array.astype(bool))
    numbers, kinds = zip(*map(dates.as_number, array.flat), strict=True)
    width = array.shape[-1] if array.ndim else 1
    per_column = tuple(common_kind(kinds[at::width], name) for at in range(width))
    return Table(np.reshape(numbers, array.shape), per_column)
