"""A covariance held as a matrix. Other forms use these methods where they have no shortcut."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcond.covariance.base import Evidence, Normal, Structure, as_square, inspected, report_fault
from jaxcond.errors import is_first_attempt, poison, report
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.factoring import Results, Trust
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.masked import DENSITY, eliminate_masked, masked_schur
from jaxcond.linalg.products import aligned, diagonal, matvec
from jaxcond.linalg.tolerances import negative_tolerance


def reported(results: Results, name: str = "covariance") -> Results:
    """Report the faults that an elimination found."""
    report_fault(results["fault"], name)
    return results


def _trust() -> Trust:
    """Hope is safe only where the faults are `reported`."""
    return "hope" if is_first_attempt() else "check"


def as_evidence(results: Results) -> Evidence:
    return Evidence(*(results[name] for name in Evidence._fields))


def invert(matrix: Array, name: str, remedy: str) -> Array:
    """Return the inverse of a positive definite matrix."""
    results = reported(eliminate(matrix, ["inverse"]), name)
    singular = results["rank"] < matrix.shape[-1]
    report(singular, f"The {name} is singular, so it has no inverse. {remedy}")
    return poison(results["inverse"], singular, 2)


class Square(Structure):
    """A form that holds one D × D array."""

    matrix: Float[Array, "*batch d d"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:-1]

    def variance(self) -> Array:
        return diagonal(self.as_matrix())

    def eliminated(self, wanted: Iterable[str], *args: Any, **kwargs: Any) -> Results:
        """Call `eliminate` on the covariance matrix, and report its faults."""
        return reported(eliminate(self.as_matrix(), wanted, *args, trust=_trust(), **kwargs))

    def _masked(self, wanted: Iterable[str], mask: Array, values: Array, centre: Array) -> Results:
        return reported(eliminate_masked(self.as_matrix(), wanted, mask, values, centre, _trust()))

    def root(self) -> Array:
        """Return a lower triangle L with LLᵀ the covariance."""
        return self.eliminated(["root"])["root"]

    def marginal(self, indices: Indices) -> Structure:
        return Dense(inspected(indices.block(self.as_matrix(), indices)))

    def evidence(self, residual: Array, centre: Array) -> Evidence:
        return as_evidence(self.eliminated(DENSITY, residual, centre=centre))

    def masked_evidence(self, mask: Array, values: Array, centre: Array) -> Evidence:
        return as_evidence(self._masked(DENSITY, mask, values, centre))

    def split(
        self, observed: Indices, rest: Indices, residual: Array, centre: Array
    ) -> tuple[Array, Structure, Array]:
        results = self.eliminated(
            ["shift", "schur"], residual, centre=centre, blocks=(observed, rest)
        )
        return results["shift"], Dense(results["schur"]), results["contradictory"]

    def complete(self, mask: Array, values: Array, centre: Array) -> tuple[Array, Array]:
        results = self._masked(["completed"], mask, values, centre)
        return results["completed"], results["contradictory"]

    def given(self, mask: Array) -> Structure:
        return Dense(reported(masked_schur(self.as_matrix(), mask))["schur"])

    def variance_given(self, mask: Array) -> Array:
        zeros = jnp.zeros(self.shape[-1], self.matrix.dtype)
        return self._masked(["variance"], mask, zeros, zeros)["variance"]

    def leave_one_out(self, residual: Array, centre: Array) -> tuple[Array, Array, Array]:
        matrix = self.as_matrix()
        variance = jax.lax.stop_gradient(abs(diagonal(matrix)))
        scale = jnp.sqrt(jnp.where(variance > 0, variance, 1))
        correlation = matrix / (scale[..., :, None] * scale[..., None, :])
        residual, centre, unit = aligned(residual, centre, scale)
        wanted = "inverse", "weights"
        results = Dense(correlation).eliminated(wanted, residual / unit, centre=centre / unit)
        # A coordinate that takes part in an exact constraint follows from the others.
        leverage = jnp.sum(results["inverse"] * correlation, -1)
        singular = (results["rank"] < self.shape[-1])[..., None]
        determined = singular & (leverage < 1 - negative_tolerance(matrix.dtype))
        precision = jnp.where(determined, 1, diagonal(results["inverse"]))
        gain, weights = aligned(jnp.where(determined, 0, scale / precision), results["weights"])
        return gain * weights, gain * unit, results["contradictory"]

    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Array:
        noise = normal((*shape, self.shape[-1]))
        return matvec(self.root(), noise)


class Dense(Square):
    """The covariance matrix itself."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = as_square(matrix, "cov")

    def as_matrix(self) -> Array:
        return self.matrix
