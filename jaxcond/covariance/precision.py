"""A covariance held as its inverse."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxcond.boundary import Checked, check
from jaxcond.covariance.dense import Evidence, Normal, Split, Square
from jaxcond.covariance.faults import check_fault, eliminated, inspected, inverted
from jaxcond.linalg.factoring import Results
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import diagonal, matvec

_IMPROPER = "That leaves an infinite variance: observe more coordinates, or add a prior."


class Precision(Square):
    """The covariance Λ⁻¹, given by the precision Λ of shape (..., D, D).

    Conditioning factors only the unobserved block, so Λ may be singular as long as that is not.
    """

    def __init__(self, precision: Any) -> None:
        self._hold(precision, "precision")

    def as_matrix(self) -> Array:
        return self.dense()[0]

    def dense(self) -> Checked[Array]:
        return inverted(self.matrix, "precision", _IMPROPER)

    def evidence(self, residual: Array, centre: Array) -> Checked[Evidence]:
        results, status = _factor(self.matrix, ["log_determinant", "root"])
        quadratic = jnp.sum(matvec(results["root"].mT, residual) ** 2, -1)
        log_determinant = -results["log_determinant"]
        return Evidence(log_determinant, results["rank"], quadratic, quadratic < 0), status

    def split(
        self, observed: Indices, rest: Indices, residual: Array, centre: Array, full: bool = False
    ) -> Checked[Split]:
        if full:
            return super().split(observed, rest, residual, centre, full)
        matrix, before = inspected(self.matrix, "precision")
        block, pull = rest.block(matrix, rest), matvec(rest.block(matrix, observed), residual)
        results, status = _factor(block, ["weights"], pull)
        split = Split(-results["weights"], Precision(block), jnp.zeros(pull.shape[:-1], bool))
        return split, before + status

    def leave_one_out(self, residual: Array, centre: Array) -> Checked[tuple[Array, Array, Array]]:
        matrix, status = inspected(self.matrix, "precision")
        status += check(jnp.any(diagonal(matrix) == 0, -1), f"A precision is zero. {_IMPROPER}")
        variance, pull = 1 / diagonal(matrix), matvec(matrix, residual)
        return (variance * pull, variance, jnp.zeros(pull.shape[:-1], bool)), status

    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Checked[Array]:
        results, status = _factor(self.matrix, ["inverse_root"])
        return matvec(results["inverse_root"], normal((*shape, self.shape[-1]))), status


def _factor(matrix: Array, wanted: list[str], residual: Array | None = None) -> Checked[Results]:
    results, _ = eliminated(matrix, wanted, residual)
    status = check_fault(results["fault"], "precision")
    singular = results["rank"] < matrix.shape[-1]
    return results, status + check(singular, f"The precision is singular. {_IMPROPER}", whole=True)
