"""A covariance held as its inverse."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxcond.covariance.base import Evidence, Normal, Structure, as_square, inspected
from jaxcond.covariance.dense import Square, invert, reported
from jaxcond.errors import poison, report
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.factoring import Results
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import aligned, diagonal, matvec

_IMPROPER = "That leaves an infinite variance: observe more coordinates, or add a prior."


class Precision(Square):
    """The covariance Λ⁻¹, given by the precision Λ of shape (..., D, D).

    Conditioning factors only the unobserved block, so Λ may be singular as long as that is not.
    """

    def __init__(self, precision: Any) -> None:
        self.matrix = as_square(precision, "precision")

    def as_matrix(self) -> Array:
        return invert(self.matrix, "precision", _IMPROPER)

    def evidence(self, residual: Array, centre: Array) -> Evidence:
        results = _factor(self.matrix, ["log_determinant", "root"])
        quadratic = jnp.sum(matvec(results["root"].mT, residual) ** 2, -1)
        return Evidence(-results["log_determinant"], results["rank"], quadratic, quadratic < 0)

    def split(
        self, observed: Indices, rest: Indices, residual: Array, centre: Array
    ) -> tuple[Array, Structure, Array]:
        matrix = inspected(self.matrix, "precision")
        block = rest.block(matrix, rest)
        pull = matvec(rest.block(matrix, observed), residual)
        results = _factor(block, ["weights"], pull)
        block = poison(block, results["bad"], 2)
        return -results["weights"], Precision(block), jnp.zeros(pull.shape[:-1], bool)

    def leave_one_out(self, residual: Array, centre: Array) -> tuple[Array, Array, Array]:
        matrix = inspected(self.matrix, "precision")
        flat = report(jnp.any(diagonal(matrix) == 0, -1), f"A precision is zero. {_IMPROPER}")
        variance, pull = aligned(poison(1 / diagonal(matrix), flat, 1), matvec(matrix, residual))
        return variance * pull, variance, jnp.zeros(pull.shape[:-1], bool)

    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Array:
        noise = normal((*shape, self.shape[-1]))
        return matvec(_factor(self.matrix, ["inverse_root"])["inverse_root"], noise)


def _factor(matrix: Array, wanted: list[str], residual: Array | None = None) -> Results:
    results = reported(eliminate(matrix, wanted, residual), "precision")
    singular = report(results["rank"] < matrix.shape[-1], f"The precision is singular. {_IMPROPER}")
    for name in wanted:
        core_ndim = {"log_determinant": 0, "weights": 1}.get(name, 2)
        results[name] = poison(results[name], singular, core_ndim)
    return results | {"bad": singular | (results["fault"] > 0)}
