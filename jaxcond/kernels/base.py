"""What a kernel is, and how kernels combine."""

import abc
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxcond.boundary import OK, Checked, Module, Status, public
from jaxcond.boundary.inputs import as_parameter
from jaxcond.boundary.labels import Labels, matched, matched_points, positions
from jaxcond.boundary.module import traceable
from jaxcond.boundary.padding import CUBIC_RUNGS, padded, unpadded
from jaxcond.boundary.tables import names_of
from jaxcond.boundary.views import with_unseen_arrays
from jaxcond.kernels.decay import measured_rates
from jaxcond.kernels.markov import Markov
from jaxcond.kernels.tails import from_plain_draws
from jaxcond.linalg.products import matmul
from jaxcond.parameters import ByColumn, check_parameters, parameters, positive

Point = Float[Array, " d"]
Points = Float[Array, "n d"]
Shape = tuple[int, ...]
Spectrum = list[tuple[Array, Float[Array, "*shape d"]]]

# Each member on the left restates the kernel's values. A subclass that redefines one of the
# methods on the right, and not that member, gets `Kernel`'s default in place of its parent's.
_RESTATES = {
    "_table": {"evaluate"},
    "stationary": {"evaluate", "table"},
    "reads_columns": {"evaluate", "table"},
    "state_space": {"evaluate", "table", "profile"},
    "spectrum": {"evaluate", "table", "profile"},
}


def _as_dims(dims: Any) -> tuple[Any, ...] | None:
    if dims is None:
        return None
    entries = tuple(np.ravel(np.array(dims, object)).tolist())
    if not entries or not all(type(x) is int or isinstance(x, np.integer | str) for x in entries):
        raise TypeError(f"`dims` must be the number or name of a column, or several, not {dims!r}.")
    return tuple(x if isinstance(x, str) else int(x) for x in entries)


def _names_any(dims: tuple[Any, ...] | None) -> bool:
    return any(isinstance(dim, str) for dim in dims or ())


class _Picked(tuple[int, ...]):
    """The `dims` of a kernel whose arguments hold those columns already."""


def _picking_columns(method: Callable[..., Array]) -> Callable[..., Array]:
    """Let a method that is written for the columns in `dims` be called with whole points."""
    if getattr(method, "picks_columns", False):
        return method

    @functools.wraps(method)
    def on_whole_points(self: "Kernel", *points: Array, **named: Array) -> Array:
        # The method may pass its arguments on to `super()`, which must not pick from them again.
        own = self if self.dims is None else self.replace(dims=_Picked(self.dims))
        named = {name: self.columns(x) for name, x in named.items()}
        return with_unseen_arrays(method)(own, *map(self.columns, points), **named)

    vars(on_whole_points)["picks_columns"] = True
    return on_whole_points


class Kernel(Module):
    """A covariance function. A subclass declares its fields and defines `evaluate`.

    It may add `state_space`, for the `StateSpace` solver, and `spectrum`, for `sample_paths`.

    Args:
        dims: The input column, or columns, that the kernel sees, by position or by name. By
            default it sees all, or those that a dict or a Series of lengths names.
    """

    dims: tuple[Any, ...] | None = eqx.field(
        default=None, kw_only=True, static=True, converter=_as_dims
    )

    stationary: ClassVar[bool] = False  # whether the values depend on x1 − x2 alone
    reads_columns: ClassVar[bool] = True  # false if it ignores them, or only hands them to `parts`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, values in _RESTATES.items():
            # `table` itself stays in place, as the parent's `evaluate` may be written with it.
            member = name.lstrip("_")
            author = next(
                vars(kind) for kind in cls.__mro__ if vars(kind).keys() & {member, *values}
            )
            if member not in author:
                setattr(cls, name, vars(Kernel)[member])
            elif name != member:
                setattr(cls, name, author[member])
        for name in "evaluate", "table":
            method = getattr(cls, name)
            if method is not vars(Kernel)["evaluate"] and not hasattr(method, "picks_columns"):
                setattr(cls, name, _picking_columns(method))

    def __check_init__(self) -> None:
        names = [x.name for x in dataclasses.fields(self) if not x.metadata.get("static")]
        for name in (name for name in names if isinstance(vars(self)[name], ByColumn)):
            lengths = vars(self)[name].lengths
            dims = self.dims or _as_dims(names_of(lengths))
            lengths, _ = matched(lengths, name, Labels(dims) if _names_any(dims) else None)
            vars(self).update({name: as_parameter(lengths), "dims": dims})
        vars(self).update(traceable({name: vars(self)[name] for name in names}))

    @abc.abstractmethod
    def evaluate(self, x1: Point, x2: Point) -> Float[Array, ""]:
        """Return the covariance of two points.

        A caller passes whole points, and a subclass's definition gets the columns in `dims`.
        """

    def __call__(self, X1: Any, X2: Any = None) -> Float[Array, "n m"]:
        """Return the matrix of covariances between the rows of `X1` and those of `X2`."""
        points, labels = matched_points(X1, "X1")
        others = points if X2 is None else matched_points(X2, "X2", labels, points.shape[1])[0]
        kernel = self.numbered(labels) if labels else self
        matrix = kernel._between(*(padded(X, rungs=CUBIC_RUNGS) for X in (points, others)))
        return unpadded(matrix, len(points), len(others))

    @public(process=True)
    def _between(self, X1: Points, X2: Points) -> Checked[Array]:
        status = check_parameters(self) + self.check_domain(self.columns(jnp.vstack([X1, X2])))
        return self.matrix(X1, X2), status

    def __add__(self, other: Any) -> "Kernel":
        return Sum(_operands(Sum, self, other))

    def __mul__(self, other: Any) -> "Kernel":
        return Product(_operands(Product, self, other))

    def __radd__(self, other: Any) -> "Kernel":
        return self if type(other) is int and other == 0 else self + other  # `sum` starts from 0

    __rmul__ = __mul__

    def columns(self, X: Any) -> Any:
        """Return the columns that this kernel sees."""
        if self.dims is None or isinstance(self.dims, _Picked):
            return X
        count = X.shape[-1]
        if _names_any(self.dims):  # `numbered` would have replaced them, had the inputs any names
            return X if count == len(self.dims) else positions(self.dims, None, "dims")
        if not all(-count <= dim < count for dim in self.dims):
            raise ValueError(f"`dims={list(self.dims)}` is out of range for {count} input columns.")
        library = np if isinstance(X, np.ndarray) else jnp
        return library.stack([X[..., dim] for dim in self.dims], -1)

    def numbered(self, labels: Labels) -> Self:
        if self.dims is None or labels.names is None:
            return super().numbered(labels)
        dims, count = positions(self.dims, labels.names, "dims"), len(labels.names)
        seen = labels.part(dim for dim in dims if -count <= dim < count)
        return super().numbered(seen).replace(dims=tuple(dims))

    def named_like(self, other: "Kernel") -> Self:
        """Undo `numbered`, given the kernel as it was."""
        parts: list[Any] = []
        other.with_parts_changed(parts.append)
        originals = iter(parts)

        def renamed(part: Module) -> Module:
            original = next(originals)
            return part.named_like(original) if isinstance(part, Kernel) else part

        return self.with_parts_changed(renamed).replace(dims=other.dims)

    def pair(self, x1: Point, x2: Point) -> Array:
        """Return `evaluate` as a scalar. The library calls it only through this."""
        value = self.evaluate(x1, x2)
        if jnp.size(value) != 1:
            raise ValueError(
                f"`{type(self).__name__}.evaluate` must return one number, not an array of shape "
                f"{jnp.shape(value)}. To use another kernel in it, call `inner.evaluate(x1, x2)`: "
                "`inner(x1, x2)` takes each vector for a column of points."
            )
        return jnp.reshape(value, ())

    def matrix(self, X1: Points, X2: Points) -> Float[Array, "n m"]:
        return _picking_columns(type(self)._table)(self, X1, X2)

    @_picking_columns
    def table(self, X1: Points, X2: Points) -> Float[Array, "n m"]:
        """Return `evaluate` for all pairs of rows."""
        return jax.vmap(jax.vmap(self.pair, (None, 0)), (0, None))(X1, X2)

    _table = table  # a subclass's own `table`, where that is valid

    def diagonal(self, X: Points) -> Float[Array, " n"]:
        return jax.vmap(self.pair)(X, X)

    def variation(self, X: Points) -> Float[Array, " n"]:
        """Return `diagonal`, less any part that only shifts all these points together."""
        return self.diagonal(X)

    def check_domain(self, X: Points) -> Status:
        """Check that the kernel is defined at these points, given the columns that it sees."""
        return OK

    def state_space(self, times: Float[Array, " n"], gaps: Float[Array, " n"]) -> Markov | None:
        """Return the state-space form, if there is one, at `times` that each follow a gap."""
        return None

    def spectrum(self, key: PRNGKeyArray, shape: Shape, columns: int) -> Spectrum | None:
        """Return terms (variance, ω) such that the kernel is Σ variance · E cos(ω · (x1 − x2)).

        Each ω holds draws of shape (*shape, columns), from a distribution that is symmetric about
        zero. `columns` counts those in `dims`. The result is None if the spectrum is not known.

        A method that can favour high frequencies also takes `weighted=False`. If that is true, each
        variance may have shape `shape`, and goes inside the expectation.
        """
        return None

    def inverse_lengths(self, X: Points) -> Array:
        """Return this kernel's own part of `inverse_lengths`, given the columns that it sees."""
        lengths = [p for p in parameters(self) if p.units == "input"]
        if any(p.owner is not self for p in lengths):  # an inner kernel may see other features
            return measured_rates(self.replace(dims=None).pair, X)
        rates = (1 / jnp.asarray(p.value) for p in lengths)
        return functools.reduce(jnp.maximum, rates, jnp.zeros(X.shape[1], X.dtype))

    def shiftable(self, columns: int) -> Bool[np.ndarray, " columns"]:
        """Flag the input columns to which a constant may be added without changing the kernel."""
        flags = np.ones(columns, bool)
        for part, seen in readers(self, np.arange(columns)):
            flags[seen] &= part.stationary
        return flags


class Constant(Kernel):
    """`variance`, everywhere."""

    variance: Any = positive(1.0, "variance")

    reads_columns: ClassVar[bool] = False

    def evaluate(self, x1: Point, x2: Point) -> Array:
        return jnp.asarray(self.variance, x1.dtype)

    def state_space(self, times: Array, gaps: Array) -> Markov:
        return Markov([[1]], [jnp.reshape(self.variance, ())], [1])

    def spectrum(
        self, key: PRNGKeyArray, shape: Shape, columns: int, weighted: bool = False
    ) -> Spectrum:
        return [(self.variance, jnp.zeros((*shape, columns), jnp.result_type(self.variance)))]


class Combination(Kernel):
    parts: tuple[Kernel, ...]

    reads_columns: ClassVar[bool] = False
    combine: ClassVar[Callable[..., Array]]
    combine_forms: ClassVar[Callable[..., Any]]
    combine_spectra: ClassVar[Callable[..., Any]]

    def evaluate(self, x1: Point, x2: Point) -> Array:
        return functools.reduce(self.combine, (part.pair(x1, x2) for part in self.parts))

    def table(self, X1: Points, X2: Points) -> Array:
        return functools.reduce(self.combine, (part.matrix(X1, X2) for part in self.parts))

    def check_domain(self, X: Points) -> Status:
        return sum((part.check_domain(part.columns(X)) for part in self.parts), OK)

    def state_space(self, times: Array, gaps: Array) -> Markov | None:
        forms = [part.state_space(times, gaps) for part in self.parts]
        return functools.reduce(self.combine_forms, forms) if all(forms) else None

    def spectrum(
        self, key: PRNGKeyArray, shape: Shape, columns: int, weighted: bool = False
    ) -> Spectrum | None:
        parts = zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)
        spectra = [_spectrum(*each, shape, columns, weighted) for each in parts]
        return functools.reduce(self.combine_spectra, spectra) if all(spectra) else None

    def inverse_lengths(self, X: Points) -> Array:
        return jnp.zeros(X.shape[1], X.dtype)


def _convolved(a: Spectrum, b: Spectrum) -> Spectrum:
    return [(u * v, omega + nu) for u, omega in a for v, nu in b]


class Sum(Combination):
    """The result of `k1 + k2 + ...`, which keeps its terms in `parts`."""

    combine = combine_spectra = staticmethod(operator.add)
    combine_forms = staticmethod(Markov.plus)


class Product(Combination):
    """The result of `k1 * k2 * ...`, which keeps its factors in `parts`."""

    combine = staticmethod(operator.mul)
    combine_forms = staticmethod(Markov.times)
    combine_spectra = staticmethod(_convolved)


def readers(kernel: Kernel, columns: np.ndarray) -> Iterator[tuple[Kernel, np.ndarray]]:
    """Yield each part of a kernel that reads the inputs, and which of `columns` it reads."""
    columns = kernel.columns(columns)
    if kernel.reads_columns:
        yield kernel, columns
    for part in kernel.parts if isinstance(kernel, Combination) else ():
        yield from readers(part, columns)


def inverse_lengths(kernel: Kernel, X: Points) -> Float[Array, " d"]:
    """Return one over the shortest distance that matters in each column, or zero if none does."""
    rates = jnp.zeros(X.shape[1], X.dtype)
    for part, seen in readers(kernel, np.arange(X.shape[1])):
        rates = rates.at[seen].max(part.inverse_lengths(X[:, seen]).astype(X.dtype))
    return rates


def fourier_features(
    key: PRNGKeyArray, kernel: Kernel, shape: tuple[int, int], like: Point
) -> tuple[Float[Array, "paths waves d"], Float[Array, " paths*waves"]]:
    """Return frequencies and amplitudes for `shape` = (paths, waves for each term of a sum)."""
    terms = _spectrum(kernel, key, shape, len(like), weighted=True)
    if terms is None:
        raise ValueError(
            "`sample_paths` needs a kernel with a `spectrum`: RBF, the Matérns, "
            "`RationalQuadratic`, `DampedCosine`, `Constant`, or their sums and products. "
            "For any kernel, `sample(key, predict(post, X_new))` is exact at fixed points."
        )
    variances = jnp.hstack([jnp.broadcast_to(v, shape) for v, _ in terms]).ravel() / shape[1]
    # A weight may underflow, where the square root has no slope.
    amplitudes = jnp.sqrt(jnp.where(variances == 0, 1, variances)) * (variances != 0)
    frequencies = jnp.hstack([omega for _, omega in terms])
    return frequencies.astype(like.dtype), amplitudes.astype(like.dtype)


def _spectrum(
    kernel: Kernel, key: PRNGKeyArray, shape: Shape, columns: int, weighted: bool
) -> Spectrum | None:
    """Return the spectrum in all the columns. Those outside `dims` have a frequency of zero."""
    picks = kernel.columns(np.eye(columns)).T
    if not weighted:
        terms = kernel.spectrum(key, shape, len(picks))
    elif "weighted" in inspect.signature(kernel.spectrum).parameters:
        terms = kernel.spectrum(key, shape, len(picks), weighted=True)  # type: ignore[call-arg]
    else:
        terms = from_plain_draws(kernel.spectrum, key, shape, len(picks))
    return terms and [(v, matmul(omega, picks.astype(omega.dtype))) for v, omega in terms]


def _operands(kind: type[Combination], *kernels: Any) -> tuple[Kernel, ...]:
    parts: list[Kernel] = []
    for kernel in kernels:
        if isinstance(kernel, kind) and kernel.dims is None:
            parts += kernel.parts
        else:
            parts.append(kernel if isinstance(kernel, Kernel) else Constant(kernel))
    return tuple(parts)
