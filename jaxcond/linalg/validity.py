"""Tell whether a matrix is a covariance, and make a computed one into a valid one."""

import enum
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int8

from jaxcond.linalg.attach import with_value
from jaxcond.linalg.batching import Broadcasting, as_rows, with_core
from jaxcond.linalg.pivoted import Pivoted, Rounding
from jaxcond.linalg.products import diagonal, diagonal_matrix
from jaxcond.linalg.rows import redo_rows
from jaxcond.linalg.tolerances import MAX_ASYMMETRY, negative_tolerance
from jaxcond.linalg.tuning import careful_rows


class Fault(enum.IntEnum):
    """What is wrong with a matrix. Zero is nothing, and the largest fault is reported."""

    INDEFINITE = 1
    NOT_SYMMETRIC = 2
    NOT_FINITE = 3
    DOUBTFUL = 4  # perhaps nothing, but the careful path was not there to tell


def inspect(
    matrix: Float[Array, "*batch n n"], semidefinite: ArrayLike = True
) -> Int8[Array, "*batch"]:
    """Return the faults that show without a factorisation, or that of not being `semidefinite`."""
    variance = diagonal(matrix)
    scale = jnp.sqrt(abs(variance))
    bound = scale[..., :, None] * scale[..., None, :]
    faults = [
        (Fault.NOT_FINITE, ~jnp.isfinite(matrix)),
        (Fault.NOT_SYMMETRIC, abs(matrix - matrix.mT) > MAX_ASYMMETRY * bound),
        (Fault.INDEFINITE, (abs(matrix) > (1 + MAX_ASYMMETRY) * bound) | (variance[..., None] < 0)),
    ]
    codes = functools.reduce(
        jnp.maximum, (jnp.int8(code) * bad.astype(jnp.int8) for code, bad in faults)
    )
    worst = jnp.max(codes, (-2, -1), initial=0)
    return jnp.maximum(worst, jnp.logical_not(semidefinite).astype(jnp.int8))


def repair(
    matrix: Float[Array, "*batch n n"],
    variance: Float[Array, "*#batch n"],
    floor: Float[ArrayLike, "*#batch"] = 0.0,
    margin: float = 1,
    flag_doubt: bool = False,
) -> tuple[Array, Int8[Array, "*batch"]]:
    """Make a difference of terms of size `variance` semidefinite on its own, smaller scale.

    Only a matrix that has mostly cancelled is touched, and derivatives pass through unchanged.
    A direction with at most the share `floor` of `variance` becomes exactly zero, so by default
    every positive variance stays. `margin` is how much rougher than a single product the matrix is.

    The `Fault` is INDEFINITE if more than rounding had to go. With `flag_doubt` nothing is
    repaired, and it is DOUBTFUL if something should have been.
    """
    floor = jnp.broadcast_to(jnp.asarray(floor, matrix.dtype), matrix.shape[:-2])
    frozen, variance, floor = jax.lax.stop_gradient((matrix, variance, floor))
    variance = jnp.broadcast_to(variance, matrix.shape[:-1]).astype(matrix.dtype)
    limit = jnp.maximum(margin * negative_tolerance(matrix.dtype), floor[..., None])
    cancelled = (diagonal(frozen) < limit * variance).any(-1)
    if flag_doubt:
        return matrix, cancelled.astype(jnp.int8) * jnp.int8(Fault.DOUBTFUL)
    repaired, indefinite = _repair(frozen, variance, floor, cancelled)
    return with_value(matrix, repaired), indefinite.astype(jnp.int8) * jnp.int8(Fault.INDEFINITE)


def _repair_rows(matrix: Array, variance: Array, floor: Array) -> tuple[Array, Array]:
    # No sources of rounding are assumed, so only the floor and negative variances stop the pivots.
    ceiling = jnp.full_like(floor, negative_tolerance(matrix.dtype))
    factor = Pivoted(matrix, Rounding(jnp.sqrt(abs(variance)), matrix[..., :0], floor, ceiling))
    repaired = factor.matrix()
    left = diagonal(matrix - repaired)
    left = jnp.where(left > floor[:, None] * variance, left, 0)
    return repaired + diagonal_matrix(left), ~factor.semidefinite


def _repair_batch(matrix: Array, variance: Array, floor: Array, needed: Array) -> tuple[Array, ...]:
    batch, size = needed.shape, matrix.shape[-1]
    rows = [as_rows(x, batch) for x in (matrix, variance, floor)]
    untouched = rows[0], jnp.zeros(needed.size, bool)
    chunk = careful_rows(size, matrix.dtype)
    results = redo_rows(_repair_rows, rows, untouched, needed.ravel(), chunk)
    return tuple(x.reshape(batch + x.shape[1:]) for x in results)


def _outline(matrix: Array, variance: Array, floor: Array, needed: Array) -> tuple[Array, ...]:
    return with_core(needed.astype(matrix.dtype), matrix.shape[-2:]), needed


_repair = Broadcasting(_repair_batch, _outline, _repair_batch)
