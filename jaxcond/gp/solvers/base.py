"""What every solver supplies: a log-determinant, a quadratic form and a predictor."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcond.kernels.base import Kernel, Points
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import diagonal_matrix, pad_with_identity
from jaxcond.linalg.tuning import block_rows
from jaxcond.module import Module


class Data(NamedTuple):
    """Observations. Their covariance K is the kernel matrix plus the noise."""

    X: Float[Array, "n d"]
    columns: Float[Array, "n c"]  # C: the residuals, then the trend's basis; zero in absent rows
    noise: Float[Array, " n"]
    present: Bool[Array, " n"]

    def covariance(self, kernel: Kernel) -> Float[Array, "n n"]:
        """Return K, with the identity in the absent rows."""
        matrix = kernel.matrix(self.X, self.X) + diagonal_matrix(self.noise)
        return pad_with_identity(matrix, self.present)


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
    def chunk(self) -> int:
        """How many points to predict at a time. Square products run fastest."""
        return block_rows(self.terms, at_least=min(self.terms, 1024))

    def cancellation(self, kernel: Kernel, spread: Array) -> Any:
        """Return how many times the terms of a mean exceed the targets' spread, or the prior's."""
        return 1

    def locate(self, kernel: Kernel, X: Points) -> Any:
        """Return `nearby`: what is better found about each point outside compiled code."""
        return None


class Invertible(Predictor):
    """The predictor of an exact solver."""

    @abc.abstractmethod
    def solve(self, kernel: Kernel, columns: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """Return K⁻¹ columns. Rows that are left off the end count as absent."""

    @abc.abstractmethod
    def precisions(self, count: int) -> Float[Array, " count"]:
        """Return the diagonal of K⁻¹."""


class Solver(Module):
    """A way to solve with K."""

    # Whether `prepared` picks neighbours or inducing points, for given rows and lengthscales.
    picks_points: ClassVar[bool] = False

    def prepared(self, kernel: Kernel, X: Any, y: Any) -> "Solver":
        """Check that the problem suits the solver, and return it with what it lacks for that."""
        return self

    def renewed(self, kernel: Kernel, X: Any, y: Any) -> "Solver":
        """Like `prepared`, but choose again what depends on the kernel's lengthscales."""
        return self.prepared(kernel, X, y)

    def report_data(self, data: Data) -> Bool[Array, ""]:
        """Report data that the solver cannot take."""
        return jnp.array(False)

    @abc.abstractmethod
    def evidence(self, kernel: Kernel, data: Data) -> Evidence: ...

    def score(self, kernel: Kernel, data: Data) -> tuple[Array, Array]:
        """Return `integrate` of the evidence, and whether that is unresolved."""
        log_determinant, gram, unresolved = self.evidence(kernel, data)
        return integrate(log_determinant, gram), unresolved

    @abc.abstractmethod
    def condition(self, kernel: Kernel, data: Data) -> tuple[Predictor, Array, Array]:
        """Return a predictor, whether it is unresolved, and whether the data contradict."""


def needs_preparing(name: str) -> ValueError:
    return ValueError(
        f"`{name}` chooses its points on the host, which a traced call cannot do. "
        "Call `gp = jaxcond.prepare(gp, X)` first, outside the transform."
    )
