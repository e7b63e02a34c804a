"""What every solver supplies: a log-determinant, a quadratic form and a predictor."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcond.boundary import OK, Module, Status, storable
from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import diagonal_matrix, matmul, pad_with_identity, symmetrize
from jaxcond.linalg.rows import scan_rows
from jaxcond.linalg.tuning import Block


@storable
class Data(NamedTuple):
    """Observations as a solver gets them. Their covariance K is the kernel matrix plus the noise.

    Attributes:
        X: The inputs.
        columns: C: the targets less their mean, then the trend's basis. Zero in absent rows.
        noise: Each row's noise variance.
        present: False for gaps and padding. There, K must be taken as the identity.
    """

    X: Float[Array, "n d"]
    columns: Float[Array, "n c"]
    noise: Float[Array, " n"]
    present: Bool[Array, " n"]

    def covariance(self, kernel: Kernel) -> Float[Array, "n n"]:
        """Return K, with the identity in the absent rows."""
        matrix = kernel.matrix(self.X, self.X) + diagonal_matrix(self.noise)
        return pad_with_identity(matrix, self.present)

    def noise_share(self, kernel: Kernel) -> Float[Array, ""]:
        """Return the least share of a variance that is noise. No pivot of a noisy row is lower."""
        shares = self.noise / (kernel.diagonal(self.X) + self.noise)
        return lax.stop_gradient(jnp.where(self.present & (self.noise > 0), shares, 1).min())


class Evidence(NamedTuple):
    """The parts of a marginal likelihood."""

    log_determinant: Float[Array, ""]
    gram: Float[Array, "c c"]  # Cᵀ K⁻¹ C
    unresolved: Bool[Array, ""]  # some pivot is lost in rounding


def integrate(log_determinant: Array, gram: Array) -> Float[Array, ""]:
    """Return the log-likelihood, less its constant, with the trend integrated out."""
    if len(gram) == 1:
        return -(log_determinant + gram[0, 0]) / 2
    trend = eliminate(gram[1:, 1:], ["log_determinant", "quadratic"], gram[1:, 0])
    return -(log_determinant + trend["log_determinant"] + gram[0, 0] - trend["quadratic"]) / 2


class Predictor(Module):
    """A solver's summary of the data. Below, k is the covariance of the data with a new point."""

    gram: Float[Array, "c c"]
    share: Float[Array, ""]  # the least share of a variance that was left at a pivot

    # Whether a mean costs so much less than a variance that the variance waits until it is read.
    cheap_mean: ClassVar[bool] = False
    grows: ClassVar[bool] = False  # whether `update` can add to it, as to `Exact`'s factor

    @abc.abstractmethod
    def moments(self, kernel: Kernel, X: Points, nearby: Any) -> tuple[Array, Array]:
        """Return kᵀK⁻¹C, and the variance that the data leave, for a chunk of points."""

    @abc.abstractmethod
    def covariance(self, kernel: Kernel, X: Points, nearby: Any) -> Float[Array, "m m"]:
        """Return the covariance that the data leave."""

    @property
    @abc.abstractmethod
    def terms(self) -> int:
        """How many terms a prediction sums."""

    @property
    def chunk(self) -> Block:
        """How many points to predict at a time. Square products run fastest."""
        return Block(self.terms, self.gram.dtype, at_least=min(self.terms, 1024))

    def cancellation(self, kernel: Kernel, spread: Array) -> Array | float:
        """Return how many times the terms of a mean exceed the targets' spread, or the prior's."""
        return 1

    def resized(self, count: int | None = None) -> Self:
        """If it keeps all the rows, return it with `count` of them, or else with padding."""
        return self

    def locate(self, kernel: Kernel, X: Points) -> Any:
        """Return `nearby` for the other methods: the result of any search on the host."""
        return None


class Invertible(Predictor):
    """The predictor of an exact solver."""

    @abc.abstractmethod
    def solve(self, kernel: Kernel, columns: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """Return K⁻¹ columns. Rows that are left off the end count as absent."""

    @abc.abstractmethod
    def precisions(self, kernel: Kernel, count: int) -> Float[Array, " count"]:
        """Return the diagonal of K⁻¹."""


class Solver(Module):
    """A way to solve with K, the covariance of the data. A subclass defines `solve`.

    The likelihood, `posterior`, `update`, `cross_validate`, `sample_paths` and `fit` follow from
    that. The built-in solvers override `evidence` and `condition` instead, to reuse their work.
    """

    # Whether `prepared` picks neighbours or inducing points, for given rows and lengthscales.
    picks_points: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass with its own `solve` must not inherit its parent's ways round that."""
        super().__init_subclass__(**options)
        for name in "evidence", "score", "condition":
            if "solve" in vars(cls) and name not in vars(cls):
                setattr(cls, name, vars(Solver)[name])

    @property
    def has_linear_cost(self) -> bool:
        """Whether time and memory grow like n, so that `fit` can afford more rows at once."""
        return self.picks_points

    def solve(
        self, kernel: Kernel, data: Data, columns: Float[Array, "n k"]
    ) -> tuple[Array, Array]:
        """Return K⁻¹ columns and log det K. `fit` differentiates both in reverse mode."""
        raise NotImplementedError(f"`{type(self).__name__}` does not define `solve`.")

    def prepared(self, kernel: Kernel, X: Points, y: Array) -> "Solver":
        """Check that the problem suits the solver, and return it with what it lacks for that."""
        return self

    def renewed(self, kernel: Kernel, X: Points, y: Array) -> "Solver":
        """Like `prepared`, but choose again what depends on the kernel's lengthscales."""
        return self.prepared(kernel, X, y)

    def padded(self, X: Points) -> Self:
        """Return a prepared solver for `X`: its own rows, followed by absent ones."""
        return self

    def check_data(self, data: Data) -> Status:
        """Check that the solver can take these data."""
        return OK

    def evidence(self, kernel: Kernel, data: Data) -> Evidence:
        return _evidence(data, *self.solve(kernel, data, data.columns))

    def score(self, kernel: Kernel, data: Data) -> tuple[Array, Array]:
        """Return `integrate` of the evidence, and whether that is unresolved."""
        log_determinant, gram, unresolved = self.evidence(kernel, data)
        return integrate(log_determinant, gram), unresolved

    def condition(self, kernel: Kernel, data: Data) -> tuple[Predictor, Array, Array]:
        """Return a predictor, whether it is unresolved, and whether the data contradict."""
        weights, log_determinant = self.solve(kernel, data, data.columns)
        _, gram, unresolved = _evidence(data, weights, log_determinant)
        predictor = Solved(gram, data.noise_share(kernel), self, data, weights)
        return predictor, unresolved, jnp.array(False)


def _evidence(data: Data, weights: Array, log_determinant: Array) -> Evidence:
    gram = symmetrize(matmul(data.columns.T, weights))
    return Evidence(log_determinant, gram, ~jnp.isfinite(log_determinant + gram.sum()))


class Solved(Invertible):
    """The predictor of a solver that has only `solve`, which each variance calls again."""

    solver: Solver
    data: Data
    weights: Float[Array, "n c"]  # K⁻¹ C

    cheap_mean: ClassVar[bool] = True

    @property
    def terms(self) -> int:
        return len(self.weights)

    def solve(self, kernel: Kernel, columns: Array) -> Array:
        columns_here = jnp.where(self.data.present[:, None], _resized(columns, self.terms), 0)
        return _resized(self.solver.solve(kernel, self.data, columns_here)[0], len(columns))

    def moments(self, kernel: Kernel, X: Points, nearby: None) -> tuple[Array, Array]:
        cross = kernel.matrix(self.data.X, X)
        explained = jnp.sum(cross * self.solve(kernel, cross), 0)
        return matmul(cross.T, self.weights), kernel.diagonal(X) - explained

    def covariance(self, kernel: Kernel, X: Points, nearby: None) -> Array:
        cross = kernel.matrix(self.data.X, X)
        return kernel.matrix(X, X) - matmul(cross.T, self.solve(kernel, cross))

    def precisions(self, kernel: Kernel, count: int) -> Array:
        def on_chunk(rows: Array) -> Array:
            units = (jnp.arange(count)[:, None] == rows[None]).astype(self.weights.dtype)
            return jnp.sum(units * self.solve(kernel, units), 0)

        return scan_rows(on_chunk, (jnp.arange(count),), self.chunk)


def _resized(columns: Array, rows: int) -> Array:
    return jnp.pad(columns[:rows], [(0, max(0, rows - len(columns))), (0, 0)])


def needs_preparing(name: str) -> ValueError:
    return ValueError(
        f"`{name}` chooses its points on the host, which a traced call cannot do. "
        "Call `gp = jaxcond.prepare(gp, X)` first, outside the transform."
    )
