"""Linear maps of a Gaussian, and linear observations of it: the two steps of a Kalman filter."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxcond.branching import largest
from jaxcond.covariance import Cholesky, Dense, LowRank
from jaxcond.covariance.base import Structure, inspected, report_fault
from jaxcond.errors import checked, is_first_attempt, poison, report
from jaxcond.gaussian.distribution import (
    Gaussian,
    as_vectors,
    on_data,
    parts,
    report_contradiction,
    report_mean,
    report_values,
)
from jaxcond.inputs import as_floats, as_parameter, promote
from jaxcond.linalg.attach import with_value
from jaxcond.linalg.products import aligned, diagonal, diagonal_matrix, matmul, matvec, symmetrize
from jaxcond.linalg.tolerances import rank_tolerance
from jaxcond.linalg.validity import repair

# When less than this share of a variance is left, subtraction has lost too many of its digits.
MIN_SHARE_BY_SUBTRACTION = 1 / 64


def affine(gaussian: Gaussian, matrix: Any, offset: Any = 0, noise: Any = 0) -> Gaussian:
    """Return the distribution of `matrix @ x + offset + e`.

    Args:
        gaussian: The distribution of x. A dense or Cholesky form is kept, so the result can be the
            carry of a `lax.scan`; other forms give a dense result.
        matrix: Shape (..., m, D).
        offset: A number, or shape (..., m).
        noise: The covariance of e: a variance, a diagonal (m,), or a matrix (..., m, m).
    """
    mean, structure = parts(gaussian)
    matrix, noise = _as_map(mean, matrix, noise)
    offset = as_parameter(offset, "offset")
    if np.ndim(offset):
        offset = as_vectors(offset, "offset", mean, matrix.shape[-2])
    return on_data(_affine, mean, structure, matrix, offset, noise)


def observe(gaussian: Gaussian, matrix: Any, values: Any, noise: Any = 0) -> Gaussian:
    """Return the distribution of x given `matrix @ x + e = values`.

    `values` has shape (..., m), and the other arguments are as for `affine`. With no noise the
    observation is an exact constraint, which may be repeated.
    """
    mean, structure = parts(gaussian)
    matrix, noise = _as_map(mean, matrix, noise)
    values = as_vectors(values, "values", mean, matrix.shape[-2])
    return on_data(_observe, mean, structure, matrix, values, noise)


def _as_map(mean: Array, matrix: Any, noise: Any) -> tuple[Array, Any]:
    matrix, noise = as_floats(matrix, "matrix", mean.dtype), as_parameter(noise, "noise")
    matrix = matrix[None] if matrix.ndim == 1 else matrix
    if matrix.shape[-1:] != mean.shape[-1:]:
        raise ValueError(
            f"`matrix` must have shape (..., m, {mean.shape[-1]}), but has shape {matrix.shape}."
        )
    rows, shape = matrix.shape[-2], np.shape(noise)
    if shape[-2:] not in ((), (rows,), (rows, rows)):
        raise ValueError(
            f"`noise` must be a variance, a diagonal ({rows},) or a matrix (..., {rows}, {rows}), "
            f"but has shape {shape}."
        )
    return matrix, noise


def _noise_matrix(noise: Array, size: int) -> Array:
    if noise.ndim >= 2:
        return inspected(noise, "noise covariance")
    bad = report(
        ~jnp.all((noise >= 0) & (noise < jnp.inf)), "A noise variance is negative or not finite."
    )
    return diagonal_matrix(jnp.broadcast_to(poison(noise, bad), (size,)))


def _report_matrix(matrix: Array) -> Array:
    return report(~jnp.isfinite(matrix).all((-2, -1)), "`matrix` holds NaN or infinity.")


def _push(cross: Array, variance: Array, matrix: Array, noise: Array) -> tuple[Array, Array]:
    """Return A Σ Aᵀ + noise from `cross` = A Σ, and whether it is semidefinite."""
    product, noise = aligned(matmul(cross, matrix.mT), noise)
    # Rounding follows the terms of the product. Noise is added after that rounding is removed.
    terms = matvec(matrix**2, variance)
    product, semidefinite = repair(symmetrize(product), terms, hope=is_first_attempt())
    return product + noise, semidefinite


def _report_indefinite(cov: Array, semidefinite: Array) -> Array:
    return poison(cov, report_fault((~semidefinite).astype(jnp.int8)), 2)


def _like(structure: Structure, mean: Array, cov: Array) -> Gaussian:
    mean = poison(mean, jnp.isnan(diagonal(cov)).any(-1), 1)
    return Gaussian(mean, Cholesky(Dense(cov).root()) if isinstance(structure, Cholesky) else cov)


@checked
def _affine(mean: Array, structure: Structure, matrix: Array, offset: Any, noise: Any) -> Gaussian:
    mean, structure, matrix, offset, noise = promote(mean, structure, matrix, offset, noise)
    size = matrix.shape[-2]
    noise, offset = _noise_matrix(noise, size), jnp.broadcast_to(offset, (*offset.shape[:-1], size))
    _report_matrix(matrix)
    mean = poison(mean, report_mean(mean), 1)
    offset = poison(
        offset, report(~jnp.isfinite(offset).all(-1), "`offset` holds NaN or infinity."), 1
    )
    if isinstance(structure, LowRank):
        variance, factor = structure.variance(), structure.factor
        own = jnp.multiply(*aligned(matrix, structure.diagonal[..., None, :]))
        cross = jnp.add(*aligned(own, matmul(matmul(matrix, factor), factor.mT)))
    else:
        cov = inspected(structure.as_matrix())
        variance, cross = diagonal(cov), matmul(matrix, cov)
    cov = _report_indefinite(*_push(cross, variance, matrix, noise))
    return _like(structure, jnp.add(*aligned(matvec(matrix, mean), offset)), cov)


@checked
def _observe(
    mean: Array, structure: Structure, matrix: Array, values: Array, noise: Any
) -> Gaussian:
    mean, structure, matrix, values, noise = promote(mean, structure, matrix, values, noise)
    noise = _noise_matrix(noise, matrix.shape[-2])
    _report_matrix(matrix)
    cov, matrix, noise = aligned(inspected(structure.as_matrix()), matrix, noise)
    mean, values, _ = aligned(mean, values, cov[..., 0])
    bad = report_mean(mean) | report_values(values)
    variance, cross = diagonal(cov), matmul(matrix, cov)
    innovation = values - matvec(matrix, mean)
    predicted = _report_indefinite(*_push(cross, variance, matrix, noise))
    centre = matvec(abs(matrix), abs(mean))
    results = Dense(predicted).eliminated(["inverse_root"], innovation, centre=centre)
    whitened = matmul(cross.mT, results["inverse_root"])
    gain = matmul(whitened, results["inverse_root"].mT)
    left = variance - jnp.sum(whitened**2, -1)

    def by_subtraction() -> tuple[Array, Array, Array]:
        posterior = cov - matmul(whitened, whitened.mT)
        return mean + matvec(gain, innovation), posterior, jnp.ones_like(left.sum(-1), bool)

    def by_joseph_form() -> tuple[Array, Array, Array]:
        identity, product = aligned(jnp.eye(cov.shape[-1], dtype=cov.dtype), matmul(gain, matrix))
        # What cancels to rounding is exactly zero, so that an exact observation leaves no variance.
        rounding = rank_tolerance(matrix.shape[-2], cov.dtype) * matmul(abs(gain), abs(matrix))
        keep = identity - product
        keep = with_value(keep, jnp.where(abs(keep) <= rounding, 0, keep))
        added = symmetrize(matmul(gain, matmul(noise, gain.mT)))
        updated = matvec(keep, mean) + matvec(gain, values)
        return updated, *_push(matmul(keep, cov), variance, keep, added)

    cancelled = largest(left < MIN_SHARE_BY_SUBTRACTION * variance)
    cancelled |= largest(diagonal(noise) < MIN_SHARE_BY_SUBTRACTION * diagonal(predicted))
    updated, posterior, semidefinite = lax.cond(cancelled, by_joseph_form, by_subtraction)
    bad |= report_contradiction(results["contradictory"])
    return _like(
        structure, poison(updated, bad, 1), _report_indefinite(symmetrize(posterior), semidefinite)
    )
