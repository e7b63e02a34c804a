"""Read the user's choice of coordinates."""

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
    indices = library.atleast_1d(indices)
    if indices.ndim != 1 or (indices.dtype == bool and traced):
        raise ValueError(
            "Coordinates are chosen by a vector of indices or by one concrete boolean mask. "
            "For a mask that is traced or differs between rows, use `impute`."
        )
    if indices.dtype == bool:
        if len(indices) != size:
            raise ValueError(f"The mask has {len(indices)} entries for {size} coordinates.")
        indices = np.flatnonzero(indices)
    if indices.size and indices.dtype.kind not in "iu":
        raise ValueError(f"Indices must be integers, but their dtype is {indices.dtype}.")

    count = len(indices)
    out_of_range = library.any((indices < -size) | (indices >= size))
    indices = indices.astype(np.int32) % max(size, 1)
    taken = jnp.bincount(indices, length=size) if traced else np.bincount(indices, minlength=size)
    repeated = library.any(taken > 1)
    rest = library.argsort(taken, stable=True)[: max(size - count, 0)].astype(np.int32)
    if traced and count <= size:
        return Selection(Indices.of(indices), Indices.of(rest), jnp.stack([out_of_range, repeated]))
    if traced or out_of_range or repeated:
        cause = _OUT_OF_RANGE if not traced and out_of_range else _REPEATED
        raise ValueError(f"{cause} Here D is {size}.")
    # A leading or trailing block is read by slices. Other choices share one compiled function.
    if np.array_equal(indices, np.arange(count)):
        return Selection(Indices.between(0, count), Indices.between(count, size), None)
    if np.array_equal(indices, np.arange(size - count, size)):
        return Selection(
            Indices.between(size - count, size), Indices.between(0, size - count), None
        )
    return Selection(Indices.of(indices), Indices.of(rest), None)
