"""The Gaussian itself, and the kinds of argument that the functions on it share."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcond.boundary import Checked, Module, Status, check, public, storable
from jaxcond.boundary.inputs import as_data, as_owned
from jaxcond.boundary.labels import (
    UNSETTLED,
    Labels,
    as_names,
    better_names,
    matched,
    names_in,
    order_of,
    with_labels,
)
from jaxcond.boundary.module import spoilt
from jaxcond.boundary.padding import rearranged
from jaxcond.boundary.status import failed, is_traced
from jaxcond.boundary.tables import Names
from jaxcond.covariance import Cholesky, Covariance, Dense, LowRank, Precision
from jaxcond.covariance.dense import Square
from jaxcond.covariance.faults import check_finite, inverted, square_in_order


@with_labels
class Gaussian(Module):
    """A multivariate Gaussian, or a batch of them.

    Args:
        mean: Shape (..., D), or one number for every coordinate.
        cov: An array (..., D, D), or a `Covariance` such as `Cholesky`, `Precision` or `LowRank`.
            It may be singular. Batch axes broadcast, and a covariance that a batch shares is
            factored once.
        names: The coordinates' names. By default those of a labelled `mean`, or else `cov`.

    Attributes:
        mean: The mean, with the whole batch shape.
        structure: The covariance, in the form that it was given.
    """

    mean: Float[Array, "*batch d"]
    structure: Covariance
    # The mean's axes that the covariance lacks. They count from the end, so that they still hold
    # after `vmap` or `scan` has put an axis in front of both.
    shared: tuple[int, ...] = eqx.field(static=True, repr=False)
    labels: Labels | None = eqx.field(static=True, repr=False)

    def __init__(self, mean: Any, cov: Any, names: Any = None) -> None:
        mean, self.structure, labels = _in_one_order(mean, cov, as_names(names))
        shape, dtype = self.structure.shape, self.structure.dtype
        is_number = type(mean) in (int, float)
        mean = np.asarray(mean, dtype) if is_number else as_owned(mean, "mean", dtype)
        whole = broadcast_vectors(mean, "mean", shape) if mean.ndim else shape
        self.mean, self.shared = _broadcast(mean, whole), tuple(range(-len(whole), -len(shape)))
        self.labels = labels or UNSETTLED
        if labels and labels.names and len(labels.names) != shape[-1]:
            raise ValueError(f"There are {len(labels.names)} names for {shape[-1]} coordinates.")

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "shared" not in fields:  # format 1
            fields = vars(Gaussian(fields["mean"], fields["structure"]))
        super().__setstate__(fields)

    @property
    def names(self) -> Names | None:
        """The names of the coordinates, if they have any."""
        return names_in(self.labels)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.mean.shape[:-1]

    def with_members(self, change: Callable[[Array, int], Array]) -> Self:
        return self.replace(
            mean=change(self.mean, 1), structure=self.structure.with_members(change)
        )

    def with_parts(self, mean: Any, cov: Any) -> "Gaussian":
        """Return a Gaussian over the same coordinates."""
        return Gaussian(mean, cov).replace(labels=self.labels)

    def aligned(self) -> Covariance:
        """Return the covariance with batch axes that broadcast with the mean's, stacked or not."""
        stacked = len(self.structure.shape) + self.shared[-1] + 1 if self.shared else 0
        return self.structure.expanded(stacked, len(self.shared)) if stacked > 0 else self.structure

    @property
    def variance(self) -> Float[Array, "*batch d"]:
        """The variance of each coordinate, in the shape of `mean`."""
        return _broadcast(self.aligned().read_variance(), self.mean.shape)

    @property
    def cov(self) -> Float[Array, "*#batch d d"]:
        """The covariance matrix. One that a whole batch shares has no batch axes."""
        return self.aligned().read_matrix()

    @property
    def precision(self) -> Float[Array, "*#batch d d"]:
        """The inverse of the covariance matrix."""
        structure = self.aligned().settled()
        return structure.matrix if isinstance(structure, Precision) else _inverse(structure)

    def factored(self) -> "Gaussian":
        """Return the same Gaussian in Cholesky form, for repeated densities and samples."""
        return self.with_parts(self.mean, Cholesky(_root(self.aligned().settled())))

    def check(self) -> Status:
        return self.structure.check() + check_finite(self.mean, "The mean holds NaN or infinity.")

    def spoilt(self, status: Status) -> Self:
        return type(self)(spoilt(self.mean, failed(status), 1), self.structure.spoilt(status))


@storable
class Marginals(NamedTuple):
    """A mean and a variance for each coordinate, with no claim about their correlations."""

    mean: Float[Array, "*batch d"]
    variance: Float[Array, "*batch d"]


def as_gaussian(gaussian: Any) -> Gaussian:
    if not isinstance(gaussian, Gaussian):
        raise TypeError(f"Expected a `Gaussian(mean, cov)`, but got {type(gaussian).__name__}.")
    return gaussian


def read_gaussian(gaussian: Any, name: str, like: Any, to_draw: bool = False) -> Gaussian:
    structure = as_gaussian(gaussian).aligned().settled(to_draw)
    if structure is not gaussian.structure:
        return Gaussian(gaussian.mean, structure)
    return gaussian.replace(labels=None) if gaussian.labels else gaussian  # cores go by position


def read_floats(values: Any, name: str, like: Array) -> Array:
    return as_data(values, name, like.dtype)


Distribution = Annotated[Gaussian, read_gaussian]
Vectors = Annotated[Array, read_floats, 1]


def as_vectors(values: Array, name: str, mean: Array, size: int | None = None) -> Array:
    """Check that vectors have `size` entries, by default the mean's, and suit its batch."""
    size = mean.shape[-1] if size is None else size
    values = values.reshape(1) if values.ndim == 0 and size == 1 else values
    broadcast_vectors(values, name, (*mean.shape[:-1], size))
    return values


def broadcast_vectors(vectors: Array, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that `vectors` and `shape` broadcast to. The last axes must match."""
    if vectors.shape[-1:] != shape[-1:]:
        raise ValueError(
            f"`{name}` must have shape (..., {shape[-1]}), but has shape {vectors.shape}."
        )
    try:
        return shape if vectors.shape == shape else np.broadcast_shapes(vectors.shape, shape)
    except ValueError:
        raise ValueError(
            f"The batch shape {vectors.shape[:-1]} of `{name}` does not broadcast with "
            f"{shape[:-1]}."
        ) from None


def check_values(values: Array) -> Status:
    message = "The observed values hold NaN or infinity. For data with gaps, use `impute`."
    return check_finite(values, message)


def check_consistent(contradictory: Bool[Array, "*batch"]) -> Status:
    return check(
        contradictory,
        "The observed values contradict each other: the covariance is singular, so they must obey "
        "an exact constraint, and they do not. If they are noisy, add that noise to the "
        "covariance.",
    )


def _in_one_order(
    mean: Any, cov: Any, names: Names | None
) -> tuple[Any, Covariance, Labels | None]:
    """Return the mean and the covariance in the order of the first of the three that has names."""
    given = Labels(names) if names else None
    mean, labels = matched(mean, "mean", given)
    labels = labels or given
    if not isinstance(cov, Covariance):
        cov, names = square_in_order(cov, "cov", names_in(labels))
        cov = Dense(cov)
    elif names := cov.names if isinstance(cov, Square | LowRank) else None:
        if order_of(names, names_in(labels), "cov"):
            raise ValueError(
                f"The columns of the `{type(cov).__name__}` are in another order than the mean's. "
                "Put the mean in their order."
            )
        cov = cov.replace(names=None)
    if names := better_names(names_in(labels), names):
        labels = labels._replace(names=names) if labels else Labels(names)
    return mean, cov, labels


def _broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    if is_traced(array):
        return jnp.broadcast_to(array, shape)
    return rearranged(lambda xp, x: xp.broadcast_to(x, shape), array)


@public(core_ndim=2)
def _root(structure: Covariance) -> Checked[Array]:
    results, status = structure.root()
    return results["root"], status


@public(core_ndim=2)
def _inverse(structure: Covariance) -> Checked[Array]:
    matrix, before = structure.dense()
    inverse, status = inverted(matrix, "covariance", "Take a `marginal` that is not singular.")
    return inverse, before + status
