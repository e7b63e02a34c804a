"""The dense likelihood's gradient, ½(ααᵀ − K⁻¹), pulled back through the kernel tile by tile."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxcond.gp.solvers.base import Data, integrate
from jaxcond.kernels.base import Kernel
from jaxcond.linalg.products import diagonal, diagonal_matrix, matmul, symmetrize
from jaxcond.linalg.sweep import sweep, tile_positions, tiling
from jaxcond.linalg.tolerances import resolution
from jaxcond.linalg.tuning import by_platform, tuning


def score_and_gradient(kernel: Kernel, data: Data, moving: PyTree) -> tuple[Array, Array, PyTree]:
    """Return what `Solver.score` does, and the gradient in (kernel, X, columns, noise).

    `moving` flags the leaves of (kernel, X) whose gradient is wanted.
    """
    run = functools.partial(_by_tiles, kernel, data, moving)
    return by_platform(lambda: tiling(len(data.X), tuning()), run)


def _by_tiles(
    kernel: Kernel, data: Data, moving: PyTree, shape: tuple[int, int]
) -> tuple[Array, Array, PyTree]:
    size, (count, height) = len(data.X), shape
    positions = tile_positions(count)

    def blocked(rows: Array, mode: str = "constant") -> Array:
        padding = [(0, count * height - size)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding, mode).reshape(count, height, *rows.shape[1:])

    X, present = blocked(data.X, "edge"), blocked(data.present)
    noise = jnp.where(present, blocked(data.noise), 1)

    def masked(tile: Array, i: Array, j: Array) -> Array:
        return jnp.where(present[i][:, None] & present[j][None, :], tile, 0)

    def build(position: tuple[Array, Array]) -> Array:
        i, j = position
        added = diagonal_matrix(jnp.where(i == j, noise[i], 0))
        return masked(kernel.matrix(X[i], X[j]), i, j) + added

    swept = sweep(lax.map(build, positions), blocked(data.columns))
    variance = jnp.where(present, blocked(kernel.diagonal(data.X)), 0) + noise
    unresolved = ~jnp.all(swept.pivots**2 > resolution(size, X.dtype) * variance)
    score, by_gram = jax.value_and_grad(integrate, 1)(2 * jnp.log(swept.pivots).sum(), swept.gram)
    weights = swept.weights
    pulled = matmul(lax.collapse(weights, 0, 2), symmetrize(by_gram)).reshape(weights.shape)
    free, held = eqx.partition((kernel, X), moving)

    def pull_back(total: PyTree, step: tuple[Array, Array, Array]) -> tuple[PyTree, Array]:
        tile, i, j = step
        outer = sum(pulled[i, :, c, None] * weights[j, None, :, c] for c in range(len(by_gram)))
        slope = masked(tile / 2 - outer, i, j) * jnp.where(i == j, 1, 2).astype(tile.dtype)

        def entries(free: PyTree) -> Array:
            kernel, X = eqx.combine(free, held)
            return kernel.matrix(X[i], X[j])

        (gradient,) = jax.vjp(entries, free)[1](slope)
        return jax.tree.map(jnp.add, total, gradient), diagonal(tile)

    zeros = jax.tree.map(jnp.zeros_like, free)
    (by_kernel, by_X), diagonals = lax.scan(pull_back, zeros, (swept.tiles, *positions))
    on_diagonal = jnp.arange(count) * (jnp.arange(count) + 3) // 2
    by_noise = diagonals[on_diagonal] / 2 - jnp.sum(pulled * weights, -1)
    by_rows = by_X, 2 * pulled, jnp.where(present, by_noise, 0)
    by_rows = jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:size], by_rows)
    return score, unresolved, (by_kernel, *by_rows)
