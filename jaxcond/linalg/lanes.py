"""Cholesky factorisation of many small matrices, one in each vector lane.

The batch axis comes last and the loops over the matrix are unrolled, so every operation is
elementwise. Each step ends in a division, which stops XLA from recomputing it in later steps.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxcond.linalg.entrywise import entrywise
from jaxcond.linalg.factor import Factorization
from jaxcond.linalg.indices import Blocks, blocks_of, in_order
from jaxcond.linalg.rows import RowFunction, map_rows, one_kernel
from jaxcond.linalg.tolerances import MAX_ASYMMETRY, negative_tolerance
from jaxcond.linalg.tuning import lane_rows

Whitened = list[Float[Array, "vectors batch"]]  # one array for each coordinate


def total[Term](terms: Iterable[Term]) -> Term:
    """Sum as a chain of additions, which fuses and vectorises where a reduction would not."""
    return functools.reduce(operator.add, terms)


def _part(array: Array, start: int, stop: int | None = None) -> Array:
    return lax.slice_in_dim(array, start, stop)


def _entries(array: Array) -> list[Array]:
    return [_part(array, index, index + 1) for index in range(len(array))]


def _batch_last(array: Array) -> Array:
    """XLA transposes two axes faster than three."""
    return lax.collapse(array, 1).T.reshape(*array.shape[1:], len(array))


class Lanes(Factorization[Whitened]):
    """The factor L of symmetric matrices, held as (row, column, batch)."""

    axis = 0

    def __init__(self, matrix: Float[Array, "k k batch"]) -> None:
        self.variance = self.diagonal(matrix)
        self.columns: list[Array] = []  # from the diagonal down
        self.lower: dict[tuple[int, int], Array] = {}
        for j, row in enumerate(_entries(matrix)):
            column = _part(row[0], j)
            pivot = _part(column, 0, 1)
            for i, earlier in enumerate(self.columns):
                entry = self.lower[j, i] = _part(earlier, j - i, j - i + 1)
                column = lax.sub(column, lax.mul(entry, _part(earlier, j - i)))
                pivot = lax.sub(pivot, lax.mul(entry, entry))
            self.lower[j, j] = lax.sqrt(pivot)
            self.columns.append(lax.div(column, self.lower[j, j]))

    @staticmethod
    def map(function: RowFunction, shared: PyTree, matrix: Array, residual: Array) -> PyTree:
        def on_chunk(shared: PyTree, *arrays: Array) -> PyTree:
            results = one_kernel(function)(shared, *map(_batch_last, arrays))
            return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), results)

        def loop(shared: PyTree, *rows: Array) -> PyTree:
            chunk = lane_rows((matrix.size + residual.size) // len(matrix), matrix.dtype)
            return map_rows(functools.partial(on_chunk, shared), rows, chunk)

        return one_kernel(loop)(shared, matrix, residual)

    @staticmethod
    def diagonal(matrix: Array) -> Array:
        size = len(matrix)
        return lax.slice_in_dim(lax.collapse(matrix, 0, 2), 0, size * size, size + 1)

    @staticmethod
    def smallest(values: Array) -> Array:
        one = jnp.ones((1, values.shape[1]), values.dtype)
        return functools.reduce(lax.min, _entries(values), one)

    @staticmethod
    def symmetric_blocks(matrix: Array, split: Blocks) -> tuple[list[Array], Array]:
        weight = 1 / abs(MAX_ASYMMETRY * Lanes.diagonal(matrix))
        excess = total(
            (matrix[j] - matrix[:, j]) ** 2 * _part(weight, j, j + 1) for j in range(len(matrix))
        )
        tolerable = total(_entries(excess * weight))[0] <= 1
        return blocks_of(matrix, split, 0, average=True), tolerable

    @staticmethod
    def looks_valid(matrix: Array) -> Array:
        """Check pairs of coordinates. Another factorisation would cost the lanes their lead."""
        bound = (1 + negative_tolerance(matrix.dtype)) * Lanes.diagonal(matrix)
        excesses = (matrix[j] ** 2 - bound * _part(bound, j, j + 1) for j in range(len(matrix)))
        return functools.reduce(lax.max, _entries(functools.reduce(lax.max, excesses)))[0] <= 0

    def gram(self, left: Whitened, right: Whitened) -> Array:
        return total(a[:, None] * b[None] for a, b in zip(left, right, strict=True))

    def squared_norms(self, whitened: Whitened) -> Array:
        return total(entry * entry for entry in whitened)

    def _substitute(self, entries: Whitened, order: range) -> Whitened:
        solved: dict[int, Array] = {}
        for j in order:
            entry = entries[j]
            for i, known in solved.items():
                entry = lax.sub(entry, lax.mul(self.lower[max(i, j), min(i, j)], known))
            solved[j] = lax.div(entry, self.lower[j, j])
        return [solved[j] for j in sorted(solved)]

    def whiten(self, side: Array) -> Whitened:
        entries = [side[:, j] for j in range(side.shape[1])]
        return self._substitute(entries, range(len(entries))) if len(side) else entries

    def finish(self, whitened: Whitened) -> Array:
        return jnp.stack(self._substitute(whitened, range(len(whitened))[::-1]), axis=1)

    def identity(self) -> Any:
        return np.eye(len(self.columns), dtype=self.variance.dtype)[:, :, None]

    def inverse_root(self) -> Array:
        return jnp.stack(self.whiten(self.identity()), axis=1)

    def root(self) -> Array:
        zeros = jnp.zeros_like(self.variance)
        return jnp.stack([jnp.concatenate([zeros[:j], c]) for j, c in enumerate(self.columns)], 1)

    def pivots(self) -> Array:
        return jnp.concatenate([self.lower[j, j] for j in range(len(self.columns))])

    def log_determinant(self) -> Array:
        # Logarithms are dear, and a product of two standard deviations cannot overflow.
        pivots = [self.lower[j, j][0] for j in range(len(self.columns))]
        pairs = (functools.reduce(lax.mul, pivots[j : j + 2]) for j in range(0, len(pivots), 2))
        return 2 * total(map(jnp.log, pairs))


class Threads(Lanes):
    """The same steps, with each matrix in the registers of one of an accelerator's threads."""

    @staticmethod
    def map(function: RowFunction, shared: PyTree, matrix: Array, residual: Array) -> PyTree:
        def on_member(split: Blocks, *arrays: Array) -> PyTree:
            results = function(split, *(x[..., None] for x in arrays))
            return jax.tree.map(lambda x: x[..., 0], results)

        def on_chunk(matrix: Array, residual: Array) -> PyTree:
            matrix, split = (
                in_order(matrix, shared) if jax.tree.leaves(shared) else (matrix, shared)
            )
            return entrywise(functools.partial(on_member, split), matrix, residual)

        chunk = lane_rows((matrix.size + residual.size) // len(matrix), matrix.dtype)
        return map_rows(on_chunk, (matrix, residual), chunk)
