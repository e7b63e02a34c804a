"""Invert a large positive definite matrix in place, working on its lower-triangle tiles only.

The block sweep operator takes n³ flops, all in matrix products, and yields the Cholesky pivots on
its way. Every step has the same shapes, so the loop compiles once for any size.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcond.branching import largest
from jaxcond.linalg.lapack import Lapack
from jaxcond.linalg.products import diagonal, matmul, symmetrize
from jaxcond.linalg.tolerances import epsilon
from jaxcond.linalg.tuning import Tuning, by_platform, tuning

# LAPACK calls this small start no threads, which would go on spinning beside XLA's own.
MAX_INNER_BLOCK = 31
ALIGNMENT = 16
# Tiles reach their full height at this many rows, and shrink by this power of the size below it.
FULL_HEIGHT_SIZE, HEIGHT_POWER = 2500, 0.7
# A product with L⁻¹ loses about as many digits as the least pivot's share has. Blocks that would
# lose more than this fraction of the dtype's digits pay two more products to refine it.
MAX_DIGITS_LOST = 0.3


class Swept(NamedTuple):
    """What sweeping a matrix A and some columns C leaves."""

    tiles: Float[Array, "tiles h h"]  # of −A⁻¹
    weights: Float[Array, "blocks h c"]  # A⁻¹ C
    gram: Float[Array, "c c"]  # Cᵀ A⁻¹ C
    pivots: Float[Array, "blocks h"]  # the diagonal of A's Cholesky factor


def tiling(size: int, sizes: Tuning) -> tuple[int, int]:
    """Return the number of blocks and their height, which together cover `size` rows."""
    # Tall tiles multiply faster, and short ones waste less on the diagonal.
    tallest = sizes.tile_size
    height = np.clip(tallest * (size / FULL_HEIGHT_SIZE) ** HEIGHT_POWER, tallest // 4, tallest)
    least = max(1, round(size / height))
    unit = ALIGNMENT if least > 1 else -(-size // MAX_INNER_BLOCK)
    options = [(n, -(-size // (n * unit)) * unit) for n in range(least, least * 3 // 2 + 1)]
    return min(options, key=lambda option: math.prod(option) ** 3 * (1 + ALIGNMENT / option[1]))


def tile_positions(blocks: int) -> tuple[Array, Array]:
    """Return the block row and the block column of each tile."""
    rows, columns = np.tril_indices(blocks)
    return jnp.asarray(rows, jnp.int32), jnp.asarray(columns, jnp.int32)


def sweep(tiles: Float[Array, "tiles h h"], columns: Float[Array, "blocks h c"]) -> Swept:
    """Sweep the matrix whose tiles lie at `tile_positions`."""
    blocks, height, count = columns.shape
    row_of, column_of = tile_positions(blocks)
    numbers = jnp.arange(blocks, dtype=jnp.int32)

    def step(state: Swept, k: Array) -> tuple[Swept, None]:
        low, high = jnp.minimum(numbers, k), jnp.maximum(numbers, k)
        panel = state.tiles[high * (high + 1) // 2 + low]
        panel = jnp.where((numbers < k)[:, None, None], panel.mT, panel)
        own = (numbers == k)[:, None, None]
        block, panel = panel[k], jnp.where(own, -jnp.eye(height, dtype=panel.dtype)[None], panel)
        pivots, (panel, whitened) = _whiten(block, (lax.collapse(panel, 0, 2), state.weights[k].T))
        pulled = matmul(panel, whitened.T).reshape(columns.shape)
        panel = panel.reshape(blocks, height, height)

        def update(index: Array, tiles: Array) -> Array:
            i, j = _at(row_of, index), _at(column_of, index)
            kept = jnp.where((i == k) | (j == k), 0, _at(tiles, index))
            tile = kept - matmul(_at(panel, i), _at(panel, j).T)
            return lax.dynamic_update_index_in_dim(
                tiles, tile, index, 0, allow_negative_indices=False
            )

        return Swept(
            lax.fori_loop(0, len(tiles), update, state.tiles),
            jnp.where(own, 0, state.weights) - pulled,
            state.gram + matmul(whitened, whitened.T),
            state.pivots.at[k].set(pivots),
        ), None

    start = Swept(tiles, columns, jnp.zeros((count, count), tiles.dtype), columns[..., 0])
    return lax.scan(step, start, numbers)[0]


def _at(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _whiten(block: Array, sides: tuple[Array, ...]) -> tuple[Array, list[Array]]:
    """Return the diagonal of the block's factor L, and L⁻¹ times the rows of each side."""
    return by_platform(
        lambda: _by_products if tuning().loops_are_cheap else _by_substitution,
        lambda method: method(block, sides),
    )


def _by_substitution(block: Array, sides: tuple[Array, ...]) -> tuple[Array, list[Array]]:
    factor = Lapack(symmetrize(block), invert=False)
    return factor.pivots(), [factor.whiten(side) for side in sides]


def _by_products(block: Array, sides: tuple[Array, ...]) -> tuple[Array, list[Array]]:
    lower, inverse = _root_and_inverse(block)
    solved = [matmul(side, inverse.T) for side in sides]

    def refined() -> list[Array]:
        pairs = zip(sides, solved, strict=True)
        return [x + matmul(side - matmul(x, lower.T), inverse.T) for side, x in pairs]

    # A product with the inverse is less accurate than substitution by L's condition number.
    # A step of refinement makes that up, and starts none of LAPACK's threads.
    pivots = diagonal(lower)
    rough = ~jnp.all(pivots**2 > epsilon(block.dtype) ** MAX_DIGITS_LOST * diagonal(block))
    return pivots, lax.cond(largest(rough), refined, lambda: solved)


def _root_and_inverse(block: Array) -> tuple[Array, Array]:
    """Return L and L⁻¹, by eliminating the block beside an identity."""
    size = len(block)
    inner = max(n for n in range(1, MAX_INNER_BLOCK + 1) if size % n == 0)

    def step(work: Array, start: Array) -> tuple[Array, Array]:
        rows = lax.dynamic_slice_in_dim(work, start, inner)
        factor = Lapack(symmetrize(lax.dynamic_slice_in_dim(rows, start, inner, 1)))
        lower, inverse = factor.root(), factor.inverse_root().T
        solved = matmul(inverse, rows)
        solved += matmul(inverse, rows - matmul(lower, solved))
        return work - matmul(solved[:, :size].T, solved), solved

    work = jnp.concatenate([block, jnp.eye(size, dtype=block.dtype)], 1)
    solved = lax.scan(step, work, jnp.arange(0, size, inner))[1].reshape(size, 2 * size)
    return jnp.triu(solved[:, :size]).T, solved[:, size:]
