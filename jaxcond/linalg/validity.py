"""Tell whether a matrix is a covariance, and make a computed one into a valid one."""

import enum
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int8

from jaxcond.linalg.attach import with_value
from jaxcond.linalg.batching import Broadcasting, with_core
from jaxcond.linalg.pivoted import pivoted_root
from jaxcond.linalg.products import diagonal, matmul, symmetrize
from jaxcond.linalg.rows import redo_rows
from jaxcond.linalg.tolerances import MAX_ASYMMETRY, negative_tolerance
from jaxcond.linalg.tuning import careful_rows


class Fault(enum.IntEnum):
    """What is wrong with a matrix. Zero is nothing, and the largest fault is reported."""

    INDEFINITE = 1
    NOT_SYMMETRIC = 2
    NOT_FINITE = 3
    DOUBTFUL = 4  # perhaps nothing, but the careful path was not there to tell


def inspect(matrix: Float[Array, "*batch n n"], semidefinite: Any = True) -> Int8[Array, "*batch"]:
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


def semidefinite_part(
    matrix: Float[Array, "rows n n"], variance: Float[Array, "rows n"]
) -> tuple[Array, Bool[Array, " rows"]]:
    """Drop what is rounding on the scale of `variance`; also say whether that was all."""
    root, _, _, semidefinite = pivoted_root(matrix, jnp.sqrt(abs(variance)))
    return symmetrize(matmul(root, root.mT)), semidefinite


def repair(
    matrix: Float[Array, "*batch n n"],
    variance: Float[Array, "*#batch n"],
    margin: float = 1,
    hope: bool = False,
) -> tuple[Array, Bool[Array, "*batch"]]:
    """Make a difference of terms of size `variance` semidefinite on its own, smaller scale.

    Only a matrix that has mostly cancelled is touched, and derivatives pass through unchanged.
    `margin` is how much rougher than a single product the matrix is. Also returns whether all
    that was removed was rounding. With `hope`, a matrix that needs repair counts as failing it.
    """
    frozen, variance = jax.lax.stop_gradient((matrix, variance))
    variance = jnp.broadcast_to(variance, matrix.shape[:-1])
    cancelled = (diagonal(frozen) < margin * negative_tolerance(matrix.dtype) * variance).any(-1)
    if hope:
        return matrix, ~cancelled
    repaired, semidefinite = _repair(frozen, variance, cancelled)
    return with_value(matrix, repaired), semidefinite


def _repair_batch(matrix: Array, variance: Array, needed: Array) -> tuple[Array, Array]:
    batch, size = needed.shape, matrix.shape[-1]
    count = math.prod(batch)
    matrix = jnp.broadcast_to(matrix, (*batch, size, size)).reshape(count, size, size)
    variance = jnp.broadcast_to(variance, (*batch, size)).reshape(count, size)
    untouched = matrix, jnp.ones(count, bool)
    chunk = careful_rows(size)
    results = redo_rows(semidefinite_part, (matrix, variance), untouched, needed.ravel(), chunk)
    return results[0].reshape(*batch, size, size), results[1].reshape(batch)


def _outline(matrix: Array, variance: Array, needed: Array) -> tuple[Array, Array]:
    return with_core(needed.astype(matrix.dtype), matrix.shape[-2:]), needed


_repair = Broadcasting(_repair_batch, _outline, _repair_batch)
