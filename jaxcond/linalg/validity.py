"""Tell whether a matrix is a covariance, and make a computed one into a valid one."""

import enum
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int8

from jaxcond.branching import where_needed
from jaxcond.linalg.attach import with_value
from jaxcond.linalg.pivoted import pivoted_root
from jaxcond.linalg.products import diagonal, matmul, symmetrize
from jaxcond.linalg.tolerances import MAX_ASYMMETRY, negative_tolerance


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
    matrix: Float[Array, "*batch n n"], variance: Float[Array, "*batch n"]
) -> tuple[Array, Bool[Array, "*batch"]]:
    """Drop what is rounding on the scale of `variance`; also say whether that was all."""
    *batch, size = variance.shape
    rows = math.prod(batch)
    scale = jnp.sqrt(abs(variance)).reshape(rows, size)
    root, _, _, semidefinite = pivoted_root(matrix.reshape(rows, size, size), scale)
    return symmetrize(matmul(root, root.mT)).reshape(matrix.shape), semidefinite.reshape(batch)


def repair(
    matrix: Float[Array, "*batch n n"], variance: Float[Array, "*#batch n"], margin: float = 1
) -> tuple[Array, Bool[Array, "*batch"]]:
    """Make a difference of terms of size `variance` semidefinite on its own, smaller scale.

    Only a matrix that has mostly cancelled is touched, and derivatives pass through unchanged.
    `margin` is how much rougher than a single product the matrix is. Also returns whether all
    that was removed was rounding.
    """
    frozen, variance = jax.lax.stop_gradient((matrix, variance))
    variance = jnp.broadcast_to(variance, matrix.shape[:-1])
    cancelled = diagonal(frozen) < margin * negative_tolerance(matrix.dtype) * variance
    needed = cancelled.any(-1)
    repaired, semidefinite = where_needed(
        needed, lambda: semidefinite_part(frozen, variance), (frozen, needed | True)
    )
    return with_value(matrix, repaired), semidefinite
