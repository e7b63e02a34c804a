"""What every form of covariance can do."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcond.errors import checked, poison, report, report_doubt
from jaxcond.inputs import as_floats
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import symmetrize
from jaxcond.linalg.validity import Fault, inspect
from jaxcond.module import Module
from jaxcond.precision import in_precision

# Returns standard normal numbers of a given shape.
Normal = Callable[[tuple[int, ...]], Array]


class Evidence(NamedTuple):
    """The parts of a log-density."""

    log_determinant: Float[Array, "*#batch"]
    rank: Int[Array, "*#batch"]
    quadratic: Float[Array, "*batch"]
    contradictory: Bool[Array, "*batch"]  # the point is outside a singular covariance's support


class Covariance(Module):
    """A batch of covariance matrices, whose entries may not have been computed yet."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The batch shape, followed by the number of coordinates."""

    @property
    def dtype(self) -> Any:
        return jax.tree.leaves(self)[0].dtype

    @abc.abstractmethod
    def as_matrix(self) -> Float[Array, "*batch d d"]: ...

    @abc.abstractmethod
    def variance(self) -> Float[Array, "*batch d"]: ...

    @abc.abstractmethod
    def settled(self) -> "Structure":
        """Return the covariance with its numbers at hand, building them if that was put off."""

    def sampler(self) -> Any:
        """Return a form that can `draw`."""
        return self.settled()

    def read(self, name: str) -> Array:
        """Call `variance` or `as_matrix` from outside any `checked` function."""
        return in_precision(functools.partial(_read, name=name), self, like=self, keep=False)


_read = checked(lambda covariance, name: getattr(covariance, name)(), static=("name",))


class Structure(Covariance):
    """A covariance that can split itself on a set of observed coordinates.

    Methods report bad values, so they are called from `checked` functions. A `residual` is a point
    minus its `centre`, the mean.
    """

    @abc.abstractmethod
    def marginal(self, indices: Indices) -> "Structure": ...

    @abc.abstractmethod
    def evidence(self, residual: Array, centre: Array) -> Evidence: ...

    @abc.abstractmethod
    def masked_evidence(self, mask: Array, values: Array, centre: Array) -> Evidence: ...

    @abc.abstractmethod
    def split(
        self, observed: Indices, rest: Indices, residual: Array, centre: Array
    ) -> tuple[Array, "Structure", Array]:
        """Return the shift of the other means, the Schur complement, and what is contradictory."""

    @abc.abstractmethod
    def complete(self, mask: Array, values: Array, centre: Array) -> tuple[Array, Array]:
        """Return the values with conditional means in their gaps, and what is contradictory."""

    @abc.abstractmethod
    def given(self, mask: Array) -> "Structure":
        """Return the conditional covariance, over all coordinates."""

    @abc.abstractmethod
    def variance_given(self, mask: Array) -> Array: ...

    @abc.abstractmethod
    def leave_one_out(self, residual: Array, centre: Array) -> tuple[Array, Array, Array]:
        """Return each coordinate's error and variance given the others, and contradictions."""

    @abc.abstractmethod
    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Array:
        """Return zero-mean samples. `shape` ends with the batch shape."""

    def settled(self) -> "Structure":
        return self


def as_square(matrix: Any, name: str) -> Any:
    """Convert a constructor's argument, and check its shape."""
    matrix = as_floats(matrix, name)
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(
            f"`{name}` must have shape (..., D, D), but has shape {matrix.shape}. "
            "For independent coordinates, pass `jnp.diag(variances)`."
        )
    return matrix


def report_fault(fault: Array, name: str = "covariance") -> Array:
    """Report what is wrong with each matrix, and return which ones are bad."""
    report(fault == Fault.NOT_FINITE.value, f"The {name} holds NaN or infinity.")
    report(
        fault == Fault.NOT_SYMMETRIC.value,
        f"The {name} is not symmetric. If this is a Cholesky factor L, pass `Cholesky(L)` or "
        "L @ L.T.",
    )
    report(
        fault == Fault.INDEFINITE.value,
        f"The {name} is not positive semidefinite: a pivot or a conditional variance is negative "
        "beyond rounding. If it was estimated pair by pair from data with gaps, use "
        "`fit_gaussian`.",
    )
    report_doubt(fault == Fault.DOUBTFUL.value)
    return fault > 0


def inspected(matrix: Array, name: str = "covariance") -> Array:
    """Symmetrise a matrix that will not be factored, checking what shows on its face."""
    return poison(symmetrize(matrix), report_fault(inspect(matrix), name), 2)


def all_finite(values: Array) -> Array:
    """Return whether each vector is free of NaN and infinity."""
    return jnp.isfinite(values).all(-1)
