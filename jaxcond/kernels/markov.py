"""A kernel of one column as a Markov process, and the sums and products of such processes."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxcond.linalg.entries import Entries, stacked


class Markov(NamedTuple):
    """A kernel's state-space form: a Markov state z of size s, with the process f = readout · z.

    Matrices and vectors are nested lists. An entry is a number, or a vector over a batch of times.

    Attributes:
        transition: The s × s matrix that takes the state before a gap to its mean after it.
        covariance: The s prior covariances of z with f.
        readout: s plain numbers.
    """

    transition: Any
    covariance: Any
    readout: Any

    def as_entries(self) -> "Markov":
        size = len(self.readout)
        transition = Entries.of((entry for row in self.transition for entry in row), (size, size))
        return Markov(transition, Entries.of(self.covariance, (size,)), np.asarray(self.readout))

    def as_arrays(self, times: Array) -> "Markov":
        transition, covariance, readout = self.as_entries()
        return Markov(stacked(transition, times), stacked(covariance, times), readout)

    def plus(self, other: "Markov") -> "Markov":
        a, b = self.as_entries(), other.as_entries()
        corner = np.zeros((len(a.readout), len(b.readout)), object)
        transition = np.block([[a.transition, corner], [corner.T, b.transition]])
        return Markov(transition, [*a.covariance, *b.covariance], [*a.readout, *b.readout])

    def times(self, other: "Markov") -> "Markov":
        pairs = zip(self.as_entries(), other.as_entries(), strict=True)
        return Markov(*(np.kron(*pair) for pair in pairs))
