"""What `fit_gaussian` needs from a kind of covariance."""

from typing import Any, Protocol

from tqdm import tqdm

from jaxcond.fitting.descent import Run
from jaxcond.fitting.table import Table
from jaxcond.gaussian.distribution import Gaussian

Point = Any  # a family's own parameters, for the standardised table


class Family(Protocol):
    """A set of Gaussians. A column that is not linked stays standard normal and independent."""

    def predictors(self, table: Table) -> int:
        """Return the number of coefficients that predict one column."""

    def support(self, table: Table) -> float:
        """Return the fewest rows that any parameter is estimated from."""

    def start(self, table: Table) -> Point: ...

    def improve(
        self, table: Table, start: Point, prior_rows: float, steps: int, bar: tqdm, rough: bool
    ) -> Run:
        """Minimise the loss plus `prior_rows` times KL(N(0, I) ‖ N(0, Σ)).

        That is the loss of as many imagined rows with uncorrelated columns. A `rough` fit stops
        once its error is small beside its standard error.
        """

    def loss(self, table: Table, point: Point) -> float:
        """Return the negative log-likelihood of the standardised, linked columns."""

    def gaussian(self, table: Table, point: Point) -> Gaussian:
        """Return the model in the table's own units."""

    def check_rows(self, table: Table) -> None:
        """Raise if the rows are plainly too few for a fit without shrinkage."""

    def check_maximum(self, table: Table, point: Point) -> None:
        """Raise if a fit without shrinkage has run off to a singular covariance by chance."""

    def notes(self, table: Table, point: Point) -> list[str]: ...
