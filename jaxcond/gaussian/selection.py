"""Read the user's choice of coordinates."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxcond.errors import is_traced, poison, report
from jaxcond.linalg.indices import Indices

_OUT_OF_RANGE = "An index is out of range: for D coordinates it must lie in [-D, D)."
_REPEATED = "An index is repeated. List each coordinate once."


class Selection(NamedTuple):
    """The chosen coordinates in the order given, and the rest ascending."""

    chosen: Indices
    rest: Indices
    problems: Bool[Array, " 2"] | None  # of traced indices; concrete ones have been checked

    def guard(self, results: Any) -> Any:
        """Report bad traced indices, and turn `results` into NaN if there are any."""
        if self.problems is None:
            return results
        bad = report(self.problems[0], _OUT_OF_RANGE) | report(self.problems[1], _REPEATED)
        return jax.tree.map(lambda leaf: poison(leaf, bad), results)


def select(indices: Any, size: int) -> Selection:
    """Accept integer indices, which may be traced, or a concrete boolean mask."""
    traced = is_traced(indices)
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
        raise ValueError(f"Indices must be integers, but their dtype is {indices.dtype}.")
    if indices.size > size:
        raise ValueError(
            f"There are {indices.size} indices for {size} coordinates, so an index is repeated or "
            "out of range."
        )
    if traced:
        return _select(jnp, indices.ravel(), size)
    return _select_concrete(indices.astype(np.int64).tobytes(), size)


def _select(library: Any, indices: Any, size: int) -> Any:
    out_of_range = library.any((indices < -size) | (indices >= size))
    indices = indices.astype(np.int32) % max(size, 1)
    taken = library.bincount(indices, **{"minlength" if library is np else "length": size})
    rest = library.argsort(taken, stable=True)[: size - len(indices)].astype(np.int32)
    problems = library.stack([out_of_range, library.any(taken > 1)])
    return Selection(Indices.of(indices), Indices.of(rest), problems)


@functools.lru_cache  # reading the indices takes longer than a small eager call does
def _select_concrete(packed: bytes, size: int) -> Selection:
    chosen, rest, problems = _select(np, np.frombuffer(packed, np.int64), size)
    if np.any(problems):
        raise ValueError(f"{(_OUT_OF_RANGE, _REPEATED)[np.argmax(problems)]} Here D is {size}.")
    # A leading or trailing block is read by slices. Other choices share one compiled function.
    count, others = len(chosen), len(rest)
    if np.array_equal(chosen.array, np.arange(count)):
        return Selection(Indices.between(0, count), Indices.between(count, size), None)
    if np.array_equal(chosen.array, np.arange(others, size)):
        return Selection(Indices.between(others, size), Indices.between(0, others), None)
    return Selection(chosen, rest, None)
