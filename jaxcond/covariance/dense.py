"""What every form of covariance can do. The defaults work on its dense matrix."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int8

from jaxcond.boundary import OK, Checked, Module, Status, public
from jaxcond.boundary.inputs import owned
from jaxcond.boundary.module import spoilt
from jaxcond.boundary.status import failed, will_retry
from jaxcond.boundary.tables import Names
from jaxcond.covariance.faults import (
    as_square,
    check_fault,
    eliminated,
    inspected,
    semidefinite,
    square_in_order,
)
from jaxcond.linalg.factoring import Results
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.masked import DENSITY, eliminate_masked, masked_schur
from jaxcond.linalg.products import diagonal, diagonal_matrix, matmul, matvec, symmetrize
from jaxcond.linalg.smooth_root import smooth_root
from jaxcond.linalg.tolerances import epsilon, negative_tolerance, rank_tolerance
from jaxcond.linalg.validity import repair

Normal = Callable[[tuple[int, ...]], Array]  # returns standard normal numbers of a given shape
# A product is rounded by about this many ε of its terms.
PRODUCT_ROUNDING = 3


class Evidence(NamedTuple):
    """The parts of a log-density."""

    log_determinant: Float[Array, "*#batch"]
    rank: Int[Array, "*#batch"]
    quadratic: Float[Array, "*batch"]
    contradictory: Bool[Array, "*batch"]  # the point is outside a singular covariance's support

    @staticmethod
    def of(results: Results) -> "Evidence":
        return Evidence(*(results[name] for name in Evidence._fields))


class Split(NamedTuple):
    """What observing some coordinates says about the others."""

    shift: Float[Array, "*batch u"]  # of their mean
    schur: "Covariance"
    contradictory: Bool[Array, "*batch"]
    gain: Float[Array, "*#batch u o"] | None = None
    evidence: Evidence | None = None  # of the observed values


class Noise(NamedTuple):
    """The noise `loading @ e`, where e has these variances, or this covariance matrix."""

    cov: Float[Array, " r"] | Float[Array, "*#batch r r"]
    loading: Float[Array, "*#batch m r"] | None = None

    def as_matrix(self) -> Float[Array, "*#batch m m"]:
        cov = diagonal_matrix(self.cov) if self.cov.ndim == 1 else self.cov
        if self.loading is None:
            return cov
        return symmetrize(matmul(self.loading, matmul(cov, self.loading.mT)))


class Covariance(Module):
    """A form of covariance matrix. A subclass declares its arrays, `shape` and `as_matrix`.

    Every array has the batch axes first, and all have equally many of them.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The batch shape, followed by the number of coordinates."""

    @abc.abstractmethod
    def as_matrix(self) -> Float[Array, "*batch d d"]:
        """Return the covariance matrix."""

    # The next few methods are called from outside any core.

    @property
    def dtype(self) -> np.dtype:
        dtypes = (x.dtype for x in jax.tree.leaves(self) if eqx.is_inexact_array(x))
        return next(dtypes, np.dtype(float))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape[:-1]

    def with_members(self, change: Callable[[Array, int], Array]) -> Self:
        rank = len(self.shape) - 1
        return jax.tree.map(lambda x: change(x, x.ndim - rank) if eqx.is_array(x) else x, self)

    def expanded(self, start: int, count: int) -> Self:
        """Insert `count` batch axes of length one."""
        index = (slice(None),) * start + (None,) * count
        return jax.tree.map(lambda leaf: leaf[index], self) if count else self

    def settled(self, to_draw: bool = False) -> "Covariance":
        """Return the covariance with its numbers at hand, building them if that was put off."""
        return self

    def narrowed(self, indices: Indices) -> "Covariance | None":
        """Return the covariance of some coordinates, if that spares `settled` the others."""
        return None

    @public(core_ndim=1)
    def read_variance(self) -> Checked[Array]:
        return self.variance()

    @public(core_ndim=2)
    def read_matrix(self) -> Checked[Array]:
        return self.dense()

    # The others are called from cores. A `residual` is a point minus its `centre`, the mean.

    def spoilt(self, status: Status) -> Self:
        if not (whole := tuple(each for each in status if each.whole)):
            return self
        return self.with_members(lambda leaf, core_ndim: spoilt(leaf, failed(whole), core_ndim))

    def dense(self) -> Checked[Float[Array, "*batch d d"]]:
        matrix = jnp.asarray(self.as_matrix())
        if matrix.shape != (*self.shape, self.shape[-1]):
            raise ValueError(
                f"`{type(self).__name__}.shape` is {self.shape}, but `as_matrix` gives "
                f"{matrix.shape}. `shape` is that shape without its last axis."
            )
        return matrix, OK

    def eliminated(self, wanted: Iterable[str], *args: Any, **options: Any) -> Checked[Results]:
        matrix, before = self.dense()
        results, status = eliminated(matrix, wanted, *args, **options)
        return results, before + status

    def _masked(
        self, wanted: Iterable[str], mask: Array, x: Array, centre: Array
    ) -> Checked[Results]:
        matrix, status = self.dense()
        results = eliminate_masked(matrix, wanted, mask, x, centre, will_retry.value)
        return results, status + check_fault(results["fault"], whole=False)

    def variance(self) -> Checked[Float[Array, "*batch d"]]:
        matrix, status = self.dense()
        return diagonal(matrix), status

    def root(self, volume: bool = False) -> Checked[Results]:
        """Return the `root`, a lower triangle L with L Lᵀ the covariance.

        With `volume`, also return the `log_determinant` and the `rank`.
        """
        return self.eliminated(["root", "log_determinant"] if volume else ["root"])

    def marginal(self, indices: Indices) -> Checked["Covariance"]:
        matrix, before = self.dense()
        block, status = inspected(indices.block(matrix, indices))
        return Dense(block), before + status

    def evidence(self, residual: Array, centre: Array) -> Checked[Evidence]:
        results, status = self.eliminated(DENSITY, residual, centre=centre)
        return Evidence.of(results), status

    def masked_evidence(self, mask: Array, values: Array, centre: Array) -> Checked[Evidence]:
        results, status = self._masked(DENSITY, mask, values, centre)
        return Evidence.of(results), status

    def split(
        self, observed: Indices, rest: Indices, residual: Array, centre: Array, full: bool = False
    ) -> Checked[Split]:
        """Condition. With `full`, the same factorisation also gives the gain and the evidence."""
        wanted = {"shift", "schur"} | ({"gain", *DENSITY} if full else set())
        results, status = self.eliminated(wanted, residual, centre=centre, blocks=(observed, rest))
        extras = (results["gain"], Evidence.of(results)) if full else (None, None)
        split = Split(results["shift"], Dense(results["schur"]), results["contradictory"], *extras)
        return split, status

    def complete(self, mask: Array, values: Array, centre: Array) -> Checked[tuple[Array, Array]]:
        """Return the values with conditional means in their gaps, and what is contradictory."""
        results, status = self._masked(["completed"], mask, values, centre)
        return (results["completed"], results["contradictory"]), status

    def given(self, mask: Array) -> Checked["Covariance"]:
        """Return the conditional covariance, over all coordinates."""
        matrix, status = self.dense()
        results = masked_schur(matrix, mask)
        return Dense(results["schur"]), status + check_fault(results["fault"], whole=False)

    def variance_given(self, mask: Array) -> Checked[Array]:
        zeros = jnp.zeros(self.shape[-1], self.dtype)
        results, status = self._masked(["variance"], mask, zeros, zeros)
        return results["variance"], status

    def leave_one_out(self, residual: Array, centre: Array) -> Checked[tuple[Array, Array, Array]]:
        """Return each coordinate's error and variance given the others, and contradictions."""
        matrix, before = self.dense()
        variance = jax.lax.stop_gradient(abs(diagonal(matrix)))
        scale = jnp.sqrt(jnp.where(variance > 0, variance, 1))
        correlation = matrix / (scale[..., :, None] * scale[..., None, :])
        wanted = "inverse", "weights"
        results, status = eliminated(correlation, wanted, residual / scale, centre=centre / scale)
        # A coordinate that takes part in an exact constraint follows from the others.
        leverage = jnp.sum(results["inverse"] * correlation, -1)
        singular = (results["rank"] < self.shape[-1])[..., None]
        determined = singular & (leverage < 1 - negative_tolerance(matrix.dtype))
        precision = jnp.where(determined, 1, diagonal(results["inverse"]))
        gain = jnp.where(determined, 0, scale / precision)
        return (gain * results["weights"], gain * scale, results["contradictory"]), before + status

    def draw(self, normal: Normal, shape: tuple[int, ...]) -> Checked[Array]:
        """Return zero-mean samples. `shape` ends with the batch shape."""
        matrix, status = self.dense()
        root, fault = smooth_root(matrix, will_retry.value)
        draws = matvec(root, normal((*shape, self.shape[-1])))
        return draws, status + check_fault(fault, whole=False)

    def carried(self) -> Checked["Covariance"]:
        """Return the form that a filter works on, whose `times` and `mapped` need no check."""
        matrix, before = self.dense()
        matrix, status = semidefinite(matrix)
        return Dense(matrix), before + status

    def times(self, matrix: Float[Array, "*#batch m d"]) -> Float[Array, "*batch m d"]:
        """Return A Σ."""
        return matmul(matrix, self.as_matrix())

    def mapped(
        self, matrix: Array, noise: Noise, to_invert: bool = False
    ) -> tuple["Covariance", Int8[Array, "*batch"]]:
        """Return A Σ Aᵀ + noise, and its `Fault`.

        Without noise, a variance that is lost in the product's rounding is zero. That is judged
        generously if the result is `to_invert`, where rounding would pass for information.
        """
        product, added = symmetrize(matmul(self.times(matrix), matrix.mT)), noise.as_matrix()
        exact = diagonal(added) == 0
        if to_invert:
            floor = exact.any(-1) * rank_tolerance(matrix.shape[-2], matrix.dtype)
        else:
            floor = exact.all(-1) * (PRODUCT_ROUNDING * epsilon(matrix.dtype))
        product, _ = jnp.broadcast_arrays(product, floor[..., None, None])
        terms = matvec(matrix**2, self.variance()[0])
        product, fault = repair(
            product, terms, floor.astype(matrix.dtype), flag_doubt=will_retry.value
        )
        return Dense(product + added), fault

    def whitening(self, residual: Array, centre: Array, full: bool) -> Checked[Results]:
        """Return the `inverse_root` of a `mapped` covariance, and if `full` its evidence."""
        return self.eliminated(
            {"inverse_root", *(DENSITY if full else ())}, residual, centre=centre
        )


class Square(Covariance):
    """A form that holds one D × D array."""

    matrix: Float[Array, "*batch d d"]
    names: Names | None = eqx.field(static=True, repr=False, default=None)  # for `Gaussian` to take

    def _hold(self, matrix: Any, name: str) -> None:
        matrix, self.names = square_in_order(matrix, name)
        self.matrix = owned(as_square(matrix, name))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[:-1]

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype


class Dense(Square):
    """The covariance matrix itself."""

    def __init__(self, matrix: Any) -> None:
        self._hold(matrix, "cov")

    def as_matrix(self) -> Array:
        return self.matrix

    def read_matrix(self) -> Array:
        return self.matrix
