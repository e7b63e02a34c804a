"""Checks of a matrix, and the messages for what linear algebra finds wrong with one."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from jaxcond.boundary import Checked, Status, check
from jaxcond.boundary.inputs import as_floats, read
from jaxcond.boundary.labels import better_names, order_of
from jaxcond.boundary.status import will_retry
from jaxcond.boundary.tables import Names, index_of, names_of
from jaxcond.linalg.elimination import eliminate, is_semidefinite
from jaxcond.linalg.factoring import Results
from jaxcond.linalg.products import symmetrize
from jaxcond.linalg.validity import Fault, inspect

_MESSAGES = {
    Fault.NOT_FINITE: "The {} holds NaN or infinity.",
    Fault.NOT_SYMMETRIC: "The {} is not symmetric. If this is a Cholesky factor L, pass "
    "`Cholesky(L)` or L @ L.T.",
    Fault.INDEFINITE: "The {} is not positive semidefinite: a pivot or a conditional variance is "
    "negative beyond rounding. If it was estimated pair by pair from data with gaps, use "
    "`fit_gaussian`.",
    Fault.DOUBTFUL: "The {} needs the rank-revealing path.",
}


def as_square(matrix: Any, name: str, like: None = None) -> Float[Array, "*batch d d"]:
    """Convert a matrix, and check its shape."""
    matrix = as_floats(matrix, name)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(
            f"`{name}` must have shape (..., D, D), but has shape {matrix.shape}. "
            "For independent coordinates, pass `jnp.diag(variances)`."
        )
    return matrix


def square_in_order(matrix: Any, name: str, names: Names | None = None) -> tuple[Any, Names | None]:
    """Put a frame's rows and columns in the order of `names`, by default its own, and return that.

    Rows without names of their own have those of the columns.
    """
    if (columns := names_of(matrix)) is None:
        return matrix, names
    index, matrix = index_of(matrix), as_square(read(matrix, name).values, name)
    if index is not None and set(index) == set(columns):
        matrix = matrix[order_of(tuple(index), columns, name) or slice(None)]
    if order := order_of(columns, names, name):
        matrix = matrix[order][:, order]
    return matrix, better_names(names, columns)


def check_fault(
    fault: Int8[Array, "*batch"], name: str = "covariance", whole: bool = True
) -> Status:
    """Return the status for each matrix's `Fault`."""
    checks = (
        check(fault == code.value, text.format(name), whole) for code, text in _MESSAGES.items()
    )
    return sum(checks, ())


def check_finite(vectors: Float[Array, "*batch d"], message: str) -> Status:
    return check(~jnp.isfinite(vectors).all(-1), message)


def eliminated(
    matrix: Array, wanted: Iterable[str], *args: Any, name: str = "covariance", **options: Any
) -> Checked[Results]:
    """Call `eliminate`. A faulty member's results are NaN already, so need no second pass."""
    results = eliminate(matrix, wanted, *args, flag_doubt=will_retry.value, **options)
    return results, check_fault(results["fault"], name, whole=False)


def inspected(matrix: Array, name: str = "covariance") -> Checked[Array]:
    """Symmetrise a matrix that will not be factored, checking what shows on its face."""
    return symmetrize(matrix), check_fault(inspect(matrix), name)


def semidefinite(matrix: Array, name: str = "covariance") -> Checked[Array]:
    """Like `inspected`, and also find a negative eigenvalue that no single entry shows."""
    symmetric = symmetrize(matrix)
    return symmetric, check_fault(inspect(matrix, is_semidefinite(symmetric)), name)


def inverted(matrix: Array, name: str, remedy: str) -> Checked[Array]:
    """Return the inverse of a positive definite matrix."""
    results, status = eliminated(matrix, ["inverse"], name=name)
    message = f"The {name} is singular, so it has no inverse. {remedy}"
    return results["inverse"], status + check(results["rank"] < matrix.shape[-1], message, True)
