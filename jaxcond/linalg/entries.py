"""Tiny matrices, one in each vector lane, in two forms that take the same indexing and arithmetic.

An array has the lanes as its last axis. `Entries` holds a separate vector for each entry, which
runs several times faster but compiles slowly for all but the smallest matrices.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcond.linalg.lanes import total


@jax.tree_util.register_pytree_node_class
class Entries(np.ndarray):
    """A NumPy array of objects, each a vector over the lanes or a plain number."""

    @staticmethod
    def of(values: Any, shape: tuple[int, ...]) -> Any:
        result = np.empty(shape, object)
        for index, value in zip(np.ndindex(shape), values, strict=True):
            result[index] = value
        return result.view(Entries)

    def tree_flatten(self) -> tuple[list[Any], tuple[int, ...]]:
        return list(self.flat), self.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, ...], values: Any) -> "Entries":
        return cls.of(values, shape)


def split(array: Array) -> Any:
    """Return an array's `Entries`."""
    return Entries.of((array[index] for index in np.ndindex(array.shape[:-1])), array.shape[:-1])


def stacked(matrix: Any, lanes: Array) -> Array:
    """Return either form as an array. `lanes` is any vector over the lanes."""
    if not isinstance(matrix, Entries):
        return matrix
    vectors = [jnp.full_like(lanes, entry) for entry in matrix.flat]
    return jnp.stack(vectors).reshape(*matrix.shape, len(lanes))


def scaled(matrix: Any, factor: Array) -> Any:
    """Multiply a matrix in either form by a vector over the lanes."""
    return matrix * (
        Entries.of([factor], (1, 1)) if isinstance(matrix, Entries) else factor[None, None]
    )


def product(a: Any, b: Any) -> Any:
    """Multiply two matrices of one form."""
    return total(a[:, j, None] * b[None, j] for j in range(a.shape[1]))


def transposed(matrix: Any) -> Any:
    return matrix.swapaxes(0, 1)


def halved(symmetric: Any) -> Any:
    """Drop the `Entries` above the diagonal, so that a loop does not compute them."""
    if not isinstance(symmetric, Entries):
        return symmetric
    return np.where(np.tri(len(symmetric), dtype=bool), symmetric, np.array(None)).view(Entries)


def mirrored(half: Any) -> Any:
    """Undo `halved`."""
    if not isinstance(half, Entries):
        return half
    return np.where(np.tri(len(half), dtype=bool), half, half.T).view(Entries)
