"""A set of coordinates that is read by a slice where it can be, and by a gather otherwise."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcond.boundary import Module


class Indices(Module):
    """The coordinates in `array`, or those in the static `span` if there is no array."""

    array: Int[Array, " k"] | None
    span: range = eqx.field(static=True)

    def __len__(self) -> int:
        return len(self.span)

    @staticmethod
    @functools.lru_cache
    def between(start: int, stop: int) -> "Indices":
        return Indices(None, range(start, stop))

    @staticmethod
    def of(array: Int[Array, " k"]) -> "Indices":
        return Indices(array, range(array.shape[-1]))

    def positions(self) -> Array | np.ndarray:
        if self.array is None:
            return np.arange(self.span.start, self.span.stop, dtype=np.int32)
        return self.array

    def take(self, values: Array, axis: int = -1) -> Array:
        if self.array is None:
            return lax.slice_in_dim(values, self.span.start, self.span.stop, axis=axis)
        return jnp.take(values, self.array, axis=axis, mode="clip")

    def block(self, matrix: Array, columns: "Indices") -> Array:
        """Return these rows and the given columns of `matrix`."""
        return columns.take(self.take(matrix, -2), -1)


Blocks = tuple[Indices, Indices]  # the coordinates to eliminate, and the rest


def blocks_of(matrix: Array, split: Blocks, axis: int, average: bool = False) -> list[Array]:
    """Return A, B and C of [[A, Bᵀ], [B, C]], whose rows lie along `axis` and columns after it."""

    def block(rows: Indices, columns: Indices) -> Array:
        return columns.take(rows.take(matrix, axis), axis + 1)

    pivots, rest = split
    pairs = (pivots, pivots), (rest, pivots), (rest, rest)
    if not average:
        return [block(*pair) for pair in pairs]
    return [(block(*pair) + block(*pair[::-1]).swapaxes(axis, axis + 1)) / 2 for pair in pairs]


def in_order(matrix: Float[Array, "*#batch d d"], split: Blocks) -> tuple[Array, Blocks]:
    """Reorder each matrix so that both sets of coordinates, which may be batched, are slices."""
    own = (x.shape[:-1] for x in jax.tree.leaves(split))
    batch = jnp.broadcast_shapes((1,) * (matrix.ndim - 2), *own)
    order = jnp.concatenate([jnp.broadcast_to(x.positions(), (*batch, len(x))) for x in split], -1)
    matrix = jnp.take_along_axis(matrix, order[..., :, None], -2, mode="clip")
    matrix = jnp.take_along_axis(matrix, order[..., None, :], -1, mode="clip")
    count = len(split[0])
    return matrix, (Indices.between(0, count), Indices.between(count, order.shape[-1]))
