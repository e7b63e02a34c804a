"""The names of columns and which held dates, and how later data are matched to them."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxcond.boundary import dates
from jaxcond.boundary.inputs import as_points, is_plain, read
from jaxcond.boundary.padding import rearranged
from jaxcond.boundary.status import is_traced
from jaxcond.boundary.storage import storable
from jaxcond.boundary.tables import Names, Table, common_kind, index_of, is_frame, names_of

Order = list[int] | None  # None leaves things as they are
MAX_LISTED = 12


@storable
class Labels(NamedTuple):
    """What is remembered of the columns of labelled data."""

    names: Names | None
    kinds: tuple[str, ...] | None = None  # as in `dates`, if known
    early: bool = False  # whether some dates lie near 1970, so that small numbers may be dates

    def part(self, positions: Iterable[int]) -> "Labels":
        """Return the labels of some columns."""
        chosen = list(positions)
        names = self.names and tuple(self.names[at] for at in chosen)
        kinds = self.kinds and tuple(self.kinds[at] for at in chosen)
        return Labels(names, kinds, self.early)


class Aside:
    """A note in a static field that is no part of the pytree's structure, and is not pickled."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return hash(None)

    def __bool__(self) -> bool:
        return self.value is not None

    def __repr__(self) -> str:
        return repr(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Unsettled(Aside):
    """The labels of a module that was built from traced arrays: none, and yet equal to any.

    This lets a `scan` whose carry starts with labels return one without them, such as the result
    of `affine`.
    """

    def __set__(self, module: Any, labels: Any) -> None:
        """Settle once the arrays are concrete, or `jit` would confuse the module with others."""
        if labels is self:
            first = jax.tree.leaves(next(iter(vars(module).values())))
            if not any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in first):
                labels = None
        vars(module)["labels"] = labels


UNSETTLED: Any = _Unsettled()


def with_labels[Kind: type](kind: Kind) -> Kind:
    """Mark a module that has the static field `labels`, which may be `UNSETTLED`."""
    kind.labels = UNSETTLED  # type: ignore[attr-defined]
    return kind


def labels_of(module: Any) -> Labels | None:
    return getattr(module, "labels", None) or None


def labelling(labels: Labels | None) -> Callable[[Any], Any] | None:
    """Return what puts the labels on a result."""
    return (lambda result: result.replace(labels=labels)) if labels else None


def as_names(names: Any) -> Names | None:
    """Convert a sequence of names."""
    if isinstance(names, str):
        raise TypeError(f"`names` must list a name for each coordinate, but is {names!r}.")
    return None if names is None else tuple(names.tolist() if hasattr(names, "tolist") else names)


def names_in(labels: Labels | None) -> Names | None:
    return labels.names if labels else None


def row_labels(matrix: Any) -> Labels | None:
    """Return the names of a frame's rows, unless pandas has merely numbered them."""
    names = as_names(index_of(matrix)) if is_frame(matrix) else None
    return Labels(names) if names and not _only_numbered(names) else None


def better_names(first: Names | None, later: Names | None) -> Names | None:
    """Return the first names, unless there are none, or only pandas' numbers beside real ones."""
    replaced = not first or (later and _only_numbered(first) and not set(later) >= set(first))
    return later if replaced and later and len(later) == len(first or later) else first


def _only_numbered(names: Names) -> bool:
    return names == tuple(range(len(names)))


def order_of(given: Names | None, wanted: Names | None, name: str, extra: bool = False) -> Order:
    """Return where each wanted name is among the given ones, which may hold `extra` ones."""
    if given is None or wanted is None or given == wanted:
        return None
    places = {label: at for at, label in enumerate(given)}
    missing = [label for label in wanted if label not in places]
    # pandas numbers what has no names, so those numbers may mean nothing.
    if missing and (_only_numbered(given) or _only_numbered(wanted)):
        return None
    unknown = [] if extra else [label for label in given if label not in set(wanted)]
    repeated = [label for at, label in enumerate(given) if places[label] != at and label in wanted]
    repeated += [label for label in dict.fromkeys(wanted) if wanted.count(label) > 1]
    faults = {"lacks": missing, "also has": unknown, "cannot match the repeated": repeated}
    if any(faults.values()):
        found = " and ".join(f"{fault} {brief(x)}" for fault, x in faults.items() if x)
        raise ValueError(
            f"`{name}` is matched by name to the columns {brief(wanted)}, but {found}. Rename its "
            "columns, or pass an array to go by position."
        )
    return [places[label] for label in wanted]


def positions(
    choice: Iterable[Any], names: Names | None, name: str, keys: bool = False
) -> list[int]:
    """Return the positions of columns that are chosen by name or by position.

    An integer is a position, unless the choice is a dict's `keys`, or no name could be one.
    """
    choice, known = list(choice), names or ()
    by_name = keys or not any(label in range(-len(known), len(known)) for label in known)
    if by_name and all(label in known for label in choice):
        return order_of(known, tuple(choice), name, extra=True) or list(range(len(choice)))
    if all(isinstance(label, int | np.integer) for label in choice):
        return list(map(operator.index, choice))
    if names is None:
        raise ValueError(
            f"`{name}` is {brief(choice)}, but must be integers, as the columns have no names. "
            "Names come from a DataFrame, a Series or `Gaussian(..., names=)`."
        )
    if missing := [label for label in choice if label not in names]:
        raise ValueError(f"There is no column {missing[0]!r}: the names are {brief(names)}.")
    return positions(choice, names, name, keys=True)


def matched(
    data: Any, name: str, labels: Labels | None = None, extra: bool = False
) -> tuple[Array, Labels | None]:
    """Read vectors, or rows, in the order of `labels`. Without any, return those of the data."""
    if type(data) in (int, float) or (not labels and is_plain(data)):
        return data, labels
    given = names_of(data)
    order = order_of(given, names_in(labels), name, extra)
    return labels_for(read(data, name, order), given, labels, name)


def matched_points(
    data: Any,
    name: str,
    labels: Labels | None = None,
    columns: int | None = None,
    known: Callable[[], Array] | None = None,
) -> tuple[Array, Labels | None]:
    """Like `matched`, for the inputs of a Gaussian process, whose frames may hold other columns.

    A vector is one column, or one point if several `columns` are expected. `known` returns earlier
    inputs, to tell whether their plain numbers were Unix times.
    """
    if isinstance(data, Mapping) or is_frame(data) or (columns or 1) > 1:
        given = names_of(data)
        table = read(data, name, order_of(given, names_in(labels), name, extra=True))
        table = table._replace(values=table.values[None]) if table.values.ndim == 1 else table
    else:
        table, title = read(data, name), getattr(data, "name", None)
        given = None if title in (None, "") or table.values.ndim > 1 else (title,)
        if table.values.ndim < 2:
            table = table._replace(kinds=common_kind(table.kinds, name))
    table = table._replace(values=as_points(table.values, name, columns))
    return labels_for(table, given, labels, name, known)


def brief(names: Sequence[Any]) -> str:
    """Return a list for a message, without its end if it is long."""
    more = len(names) - MAX_LISTED
    return f"{list(names[:MAX_LISTED])}" + f" and {more} more" * (more > 0)


def labels_for(
    table: Table,
    names: Names | None,
    labels: Labels | None,
    name: str,
    known: Callable[[], Array] | None = None,
) -> tuple[Array, Labels | None]:
    """Check a table that is in the order of `labels`. Return its values, and all its labels."""
    values, width = table.values, (table.values.shape or (1,))[-1]
    if not (labels or names) and table.kinds == dates.NUMBER:
        return values, None
    kinds = (table.kinds,) * width if isinstance(table.kinds, str) else table.kinds
    before = labels.kinds if labels else None
    if labels and len(before or labels.names or kinds) != width:  # no match, even by position
        return values, None
    if known or before:
        titles = names_in(labels) or range(width)
        for at, pair in enumerate(zip(before or (dates.NUMBER,) * width, kinds, strict=True)):
            if pair[0] != pair[1]:
                _check_kinds(*pair, f"Column {titles[at]!r} of `{name}`", known, at)
    if labels and before:
        plain = [a in dates.DATES and b == dates.NUMBER for a, b in zip(before, kinds, strict=True)]
        values = (
            _checked_seconds(values, np.array(plain), labels.early, name) if any(plain) else values
        )
        return values, labels._replace(names=better_names(labels.names, names))
    kinds = tuple(dates.NUMBER if kind == dates.TEXT else kind for kind in kinds)
    names = better_names(names_in(labels), names)
    if set(kinds) <= {dates.NUMBER} and (names is None or not values.ndim):
        return values, labels or None
    return values, Labels(names, kinds, _are_early(values, kinds))


def _check_kinds(
    before: str, now: str, subject: str, known: Callable[[], Array] | None, column: int
) -> None:
    wrong = dates.clash(before, now)
    if before == dates.NUMBER and now in dates.DATES:
        earlier = None if known is None else known()
        wrong = earlier is None or not (
            is_traced(earlier) or dates.look_like_dates(np.asarray(earlier)[..., column]).any()
        )
    if wrong:
        raise ValueError(f"{subject} holds {now}, but the earlier data held {before}. Convert it.")


def _checked_seconds(values: Array, columns: np.ndarray, early: bool, name: str) -> Array:
    """Refuse plain numbers in columns of dates, unless they could be Unix times near those."""

    def stray(x: Any) -> Any:
        size = abs(x.astype(np.float32))
        small = (size > 1000) & (size < 3000) if early else size < dates.USUAL_SECONDS[0]  # years
        return (small | (size > dates.USUAL_SECONDS[1])) & columns.reshape(x.shape[-1:])

    if is_traced(values):  # infinity fails the core's own check
        return rearranged(lambda xp, x: xp.where(stray(x), np.inf, x), values)
    if (bad := stray(np.asarray(values))).any():
        raise ValueError(
            f"`{name}` holds {np.asarray(values)[bad].flat[0]:g} where the earlier data held "
            "dates. Plain numbers are Unix seconds, and that is far from the data. Pass dates."
        )
    return values


def _are_early(values: Array, kinds: tuple[str, ...]) -> bool:
    columns = [at for at, kind in enumerate(kinds) if kind in dates.DATES]
    if not columns or is_traced(values):
        return False
    return bool((np.atleast_1d(values)[..., columns] < 2 * dates.USUAL_SECONDS[0]).any())
