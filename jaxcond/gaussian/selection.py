"""Read the user's choice of coordinates."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxcond.boundary import OK, Module, Status, check, is_traced
from jaxcond.boundary.inputs import read
from jaxcond.boundary.labels import Labels, order_of, positions
from jaxcond.boundary.tables import Names, names_of
from jaxcond.linalg.indices import Indices

_OUT_OF_RANGE = "An index is out of range: for D coordinates it must lie in [-D, D)."
REPEATED = "An index is repeated. List each coordinate once."


class Selection(Module):
    """The chosen coordinates in the order given, and the rest ascending."""

    chosen: Indices
    rest: Indices
    problems: Bool[Array, " 2"] | None = None  # of traced indices; concrete ones have been checked

    def check(self) -> Status:
        if self.problems is None:
            return OK
        return check(self.problems[0], _OUT_OF_RANGE, True) + check(
            self.problems[1], REPEATED, True
        )


def select(indices: Any, size: int, labels: Labels | None = None) -> Selection:
    """Accept names, integer indices, which may be traced, or a concrete boolean mask."""
    if isinstance(indices, Selection):
        return indices
    traced = is_traced(indices)
    if labels and labels.names and not (traced or isinstance(indices, slice)):
        indices = _by_position(indices, labels.names)
    library: Any = jnp if traced else np
    indices = np.arange(size)[indices] if isinstance(indices, slice) else library.asarray(indices)
    if indices.ndim > 1 or (indices.dtype == bool and traced):
        raise ValueError(
            "Coordinates are chosen by a vector of indices or by one concrete boolean mask. "
            "For a mask that is traced or differs between rows, use `impute`."
        )
    if indices.dtype == bool:
        if indices.size != size:
            raise ValueError(f"The mask has {indices.size} entries for {size} coordinates.")
        indices = np.flatnonzero(indices)
    if indices.size and indices.dtype.kind not in "iu":
        raise ValueError(
            f"Indices must be integers, but their dtype is {indices.dtype}. To choose by name, "
            "build the Gaussian from labelled data, or with `names=`."
        )
    if indices.size > size:
        raise ValueError(
            f"There are {indices.size} indices for {size} coordinates, so an index is repeated or "
            "out of range."
        )
    if traced:
        return _select_traced(jnp, indices.ravel(), size)
    return _select_concrete(indices.astype(np.int64).tobytes(), size)


def labels_at(labels: Labels | None, indices: Indices) -> Labels | None:
    """Return the labels of some coordinates. Those of traced indices are not known."""
    return labels.part(indices.positions().tolist()) if labels and not is_traced(indices) else None


def _by_position(choice: Any, names: Names) -> Any:
    """Turn names into positions, and put a labelled mask in order."""
    choice = choice.tolist() if isinstance(choice, jax.Array | np.ndarray) else choice
    is_one = np.isscalar(choice) or (isinstance(choice, tuple) and choice in names)
    entries = [choice] if is_one else list(choice)
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        return read(choice, "mask", order_of(names_of(choice), names, "mask")).values
    return positions(entries, names, "indices")


Coordinates = Annotated[Selection, lambda indices, name, like: select(indices, like.shape[-1])]


def _select(library: Any, indices: Int[Array, " k"], size: int) -> Selection:
    out_of_range = library.any((indices < -size) | (indices >= size))
    indices = indices.astype(np.int32) % max(size, 1)
    numbers = library.arange(size + 1, dtype=np.int32)
    taken = library.diff(library.searchsorted(library.sort(indices), numbers))
    rest = library.argsort(taken, stable=True)[: size - len(indices)].astype(np.int32)
    problems = library.stack([out_of_range, library.any(taken > 1)])
    return Selection(Indices.of(indices), Indices.of(rest), problems)


_select_traced = jax.jit(_select, static_argnums=(0, 2))


@functools.lru_cache  # reading the indices takes longer than a small eager call does
def _select_concrete(packed: bytes, size: int) -> Selection:
    indices: Any = np.frombuffer(packed, np.int64)
    selection = _select(np, indices, size)
    for bad, message, _ in selection.check():
        if bad:
            raise ValueError(f"{message} Here D is {size}.")
    # A leading or trailing block is read by slices. Other choices share one compiled function.
    count, others = len(selection.chosen), len(selection.rest)
    if np.array_equal(indices % max(size, 1), np.arange(count)):
        return Selection(Indices.between(0, count), Indices.between(count, size))
    if np.array_equal(indices % size, np.arange(others, size)):
        return Selection(Indices.between(others, size), Indices.between(0, others))
    return Selection(selection.chosen, selection.rest)
