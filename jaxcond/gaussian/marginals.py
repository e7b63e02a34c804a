"""Marginals, which also put a Gaussian's coordinates in another order."""

from typing import Any

from jaxcond.boundary import Checked, public
from jaxcond.boundary.labels import labelling, labels_of
from jaxcond.boundary.padding import picked
from jaxcond.boundary.public import Matched
from jaxcond.gaussian.distribution import Distribution, Gaussian, as_gaussian
from jaxcond.gaussian.selection import Coordinates, labels_at, select


def _narrowed(gaussian: Gaussian, indices: Any) -> Matched:
    """Choose by name, and choose before a covariance that was put off is built."""
    labels = labels_of(as_gaussian(gaussian))
    selection = select(indices, gaussian.mean.shape[-1], labels)
    label = labelling(labels_at(labels, selection.chosen))
    if (part := gaussian.structure.narrowed(selection.chosen)) is None:
        return (gaussian, selection), label
    everything = select(slice(None), len(selection.chosen)).replace(problems=selection.problems)
    return (Gaussian(picked(gaussian.mean, selection.chosen.positions()), part), everything), label


@public(match=_narrowed)
def marginal(gaussian: Distribution, indices: Coordinates) -> Checked[Gaussian]:
    """Return the distribution of some coordinates, chosen as for `condition`, in that order."""
    structure, status = gaussian.structure.marginal(indices.chosen)
    return Gaussian(indices.chosen.take(gaussian.mean), structure), status
