"""Linear maps of a Gaussian, and linear observations of it: the two steps of a Kalman filter."""

from typing import Annotated, Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxcond.boundary import Checked, Status, check, public
from jaxcond.boundary.inputs import as_parameter
from jaxcond.branching import largest
from jaxcond.covariance import Cholesky, Covariance, Dense
from jaxcond.covariance.dense import Evidence, Noise, Split
from jaxcond.covariance.faults import check_fault, check_finite, semidefinite
from jaxcond.gaussian import naming
from jaxcond.gaussian.distribution import (
    Distribution,
    Gaussian,
    Vectors,
    as_vectors,
    check_consistent,
    check_values,
    read_floats,
)
from jaxcond.linalg.attach import with_value
from jaxcond.linalg.products import diagonal, matmul, matvec, symmetrize
from jaxcond.linalg.tolerances import rank_tolerance

# When less than this share of a variance is left, subtraction has lost too many of its digits.
MIN_SHARE_BY_SUBTRACTION = 1 / 64


def _read_numbers(value: Any, name: str, like: Array) -> Any:
    return as_parameter(value, name, like.dtype)


Matrices = Annotated[Array, read_floats, 2]
Offset = Annotated[Any, _read_numbers, 1]
Variances = Annotated[Any, _read_numbers, 2]


@public(match=naming.affine)
def affine(
    gaussian: Distribution, matrix: Matrices, offset: Offset = 0, noise: Variances = 0
) -> Checked[Gaussian]:
    """Return the distribution of `matrix @ x + offset + e`.

    Args:
        gaussian: The distribution of x. A dense or Cholesky form is kept, so the result can be the
            carry of a `lax.scan`; other forms give a dense result.
        matrix: Shape (..., m, D). A frame's index names the result's coordinates.
        offset: A number, or shape (..., m).
        noise: The covariance of e: a variance, a diagonal (m,), or a matrix (..., m, m).
    """
    (prior, matrix, added), status = _as_map(gaussian, matrix, noise)
    rows = matrix.shape[-2]
    offset = as_vectors(offset, "offset", gaussian.mean, rows) if offset.ndim else offset[None]
    structure, fault = prior.mapped(matrix, added)
    status += check_finite(offset, "`offset` holds NaN or infinity.") + check_fault(fault)
    return Gaussian(matvec(matrix, gaussian.mean) + offset, structure), status


@public(match=naming.observe)
def observe(
    gaussian: Distribution, matrix: Matrices, values: Vectors, noise: Variances = 0
) -> Checked[Gaussian]:
    """Return the distribution of x given `matrix @ x + e = values`.

    `values` has shape (..., m), and the other arguments are as for `affine`. With no noise the
    observation is an exact constraint, which may be repeated.
    """
    (mean, split), status = measured(gaussian, matrix, values, noise)
    return Gaussian(mean, split.schur), status


def measured(
    gaussian: Gaussian, matrix: Array, values: Array, noise: Array, full: bool = False
) -> Checked[tuple[Array, Split]]:
    """Return `observe`'s mean and covariance with its gain, and if `full` with its evidence."""
    (prior, matrix, added), status = _as_map(gaussian, matrix, noise)
    mean, values = gaussian.mean, as_vectors(values, "values", gaussian.mean, matrix.shape[-2])
    innovation = values - matvec(matrix, mean)
    predicted, fault = prior.mapped(matrix, added, to_invert=True)
    results, after = predicted.whitening(innovation, matvec(abs(matrix), abs(mean)), full)
    status += check_values(values) + check_fault(fault) + after
    whitened = matmul(prior.times(matrix).mT, results["inverse_root"])
    gain = matmul(whitened, results["inverse_root"].mT)
    shift = matvec(gain, innovation)

    def by_subtraction() -> tuple[Array, Covariance, Array]:
        posterior = symmetrize(prior.as_matrix() - matmul(whitened, whitened.mT))
        return mean + shift, Dense(posterior), jnp.zeros_like(posterior.sum((-2, -1)), jnp.int8)

    def by_joseph_form() -> tuple[Array, Covariance, Array]:
        keep = jnp.eye(mean.shape[-1], dtype=mean.dtype) - matmul(gain, matrix)
        # What cancels to rounding is exactly zero, so that an exact observation leaves no variance.
        rounding = rank_tolerance(matrix.shape[-2], mean.dtype) * matmul(abs(gain), abs(matrix))
        keep = with_value(keep, jnp.where(abs(keep) <= rounding, 0, keep))
        # A coordinate that keeps nothing of its prior does not keep its mean's rounding either.
        updated = jnp.where((keep == 0).all(-1), matvec(gain, values), mean + shift)
        structure, fault = prior.mapped(keep, Noise(added.cov, gain))
        return with_value(mean + shift, updated), structure, fault

    if isinstance(prior, Cholesky):
        updated, posterior, fault = by_joseph_form()
    else:
        variance, spread = prior.variance()[0], predicted.variance()[0]
        cancelled = largest(
            variance - jnp.sum(whitened**2, -1) < MIN_SHARE_BY_SUBTRACTION * variance
        )
        cancelled |= largest(diagonal(added.as_matrix()) < MIN_SHARE_BY_SUBTRACTION * spread)
        updated, posterior, fault = lax.cond(cancelled, by_joseph_form, by_subtraction)
    status += check_fault(fault) + check_consistent(results["contradictory"])
    evidence = Evidence.of(results) if full else None
    return (updated, Split(shift, posterior, results["contradictory"], gain, evidence)), status


def _as_map(
    gaussian: Gaussian, matrix: Array, noise: Array
) -> Checked[tuple[Covariance, Array, Noise]]:
    matrix, size = matrix[None] if matrix.ndim == 1 else matrix, gaussian.mean.shape[-1]
    if matrix.shape[-1:] != (size,):
        raise ValueError(
            f"`matrix` must have shape (..., m, {size}), but has shape {matrix.shape}."
        )
    rows = matrix.shape[-2]
    if noise.shape[-2:] not in ((), (rows,), (rows, rows)):
        raise ValueError(
            f"`noise` must be a variance, a diagonal ({rows},) or a matrix (..., {rows}, {rows}), "
            f"but has shape {noise.shape}."
        )
    if noise.ndim >= 2:
        noise, status = semidefinite(noise, "noise covariance")
    else:
        noise, status = jnp.broadcast_to(noise, (rows,)), check_noise(noise)
    status += check(~jnp.isfinite(matrix).all((-2, -1)), "`matrix` holds NaN or infinity.", True)
    prior, after = gaussian.structure.carried()
    return (prior, matrix, Noise(noise)), status + after


def check_noise(variances: Array) -> Status:
    bad = ~jnp.all((variances >= 0) & (variances < jnp.inf))
    return check(bad, "A noise variance is negative or not finite.", whole=True)
