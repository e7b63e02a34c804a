"""Match labelled arguments by name, so that the cores can go by position.

Each function is the `match` of the public function of its name.
"""

from typing import Any

import jax
import numpy as np

from jaxcond.boundary import is_traced
from jaxcond.boundary.inputs import read
from jaxcond.boundary.labels import (
    Labels,
    Order,
    labelling,
    labels_of,
    matched,
    names_in,
    order_of,
    positions,
    row_labels,
)
from jaxcond.boundary.padding import picked
from jaxcond.boundary.public import Matched
from jaxcond.boundary.tables import check_same_rows, is_frame, names_of
from jaxcond.covariance.faults import square_in_order
from jaxcond.gaussian.distribution import Gaussian, as_gaussian
from jaxcond.gaussian.marginals import marginal
from jaxcond.gaussian.selection import labels_at, select


def condition(gaussian: Gaussian, observed: Any, values: Any) -> Matched:
    labels, keyed = labels_of(as_gaussian(gaussian)), values is None
    if keyed:
        if (keys := names_of(observed)) is None:
            raise TypeError("`condition` needs `values`, unless `observed` is a dict of them.")
        values, observed = observed, positions(keys, names_in(labels), "observed", keys=True)
    if not labels:
        return (gaussian, observed, values), None
    selection = select(observed, gaussian.mean.shape[-1], None if keyed else labels)
    wanted = labels_at(labels, selection.chosen)
    if wanted is None and names_of(values):
        raise ValueError("Labelled `values` cannot be matched to traced indices. Pass an array.")
    wanted = wanted._replace(names=None) if wanted and keyed else wanted  # they are in order
    values, _ = matched(values, "values", wanted, extra=True)
    return (gaussian, selection, values), labelling(labels_at(labels, selection.rest))


def impute(gaussian: Gaussian, x: Any) -> Matched:
    labels = labels_of(gaussian)
    if labels and (order := _order_of_table(x, labels)):
        gaussian, labels = marginal(gaussian.replace(labels=None), order), labels.part(order)
    values, labels = matched(x, "x", labels)
    return (gaussian, values), labelling(labels)


def leave_one_out(gaussian: Gaussian, x: Any) -> Matched:
    arguments = gaussian, matched(x, "x", labels_of(gaussian))[0]
    if order := _order_of_table(x, labels_of(gaussian)):
        return arguments, lambda result: jax.tree.map(lambda part: picked(part, order), result)
    return arguments, None


def log_density(gaussian: Gaussian, x: Any, observed: Any) -> Matched:
    values, labels = matched(x, "x", labels_of(gaussian))
    if observed is not None and (names := names_in(labels)):
        if is_frame(x) and is_frame(observed):
            check_same_rows(x=x, observed=observed)
        # A mask without names has the columns of the table that it masks.
        own, observed = names_of(observed), read(observed, "observed").values
        order = order_of(own or names_of(x), names, "observed")
        observed = (
            picked(observed, order) if order and observed.shape[-1:] == (len(order),) else observed
        )
    return (gaussian, values, observed), None


def affine(gaussian: Gaussian, matrix: Any, offset: Any, noise: Any) -> Matched:
    *arguments, rows = _linear_map(gaussian, matrix, offset, "offset", noise)
    # A `scan` whose carry starts without labels cannot take any on.
    bare_carry = rows and not labels_of(gaussian) and is_traced(gaussian)
    return (gaussian, *arguments), None if bare_carry else labelling(rows)


def observe(gaussian: Gaussian, matrix: Any, values: Any, noise: Any) -> Matched:
    *arguments, _ = _linear_map(gaussian, matrix, values, "values", noise)
    return (gaussian, *arguments), labelling(labels_of(gaussian))


def kl_divergence(p: Gaussian, q: Gaussian) -> Matched:
    order = order_of(names_in(labels_of(p)), names_in(labels_of(q)), "p")
    return (marginal(p.replace(labels=None), order) if order else p, q), None


def mutual_information(gaussian: Gaussian, a: Any, b: Any) -> Matched:
    size, labels = as_gaussian(gaussian).mean.shape[-1], labels_of(gaussian)
    return (gaussian, select(a, size, labels), select(b, size, labels)), None


def blocks(cov: Any, observed: Any) -> Matched:
    cov, names = square_in_order(cov, "cov")
    return (cov, select(observed, len(names), Labels(names)) if names else observed), None


def _order_of_table(table: Any, labels: Labels | None) -> Order:
    """Return the coordinate that each of a table's columns stands for."""
    order = order_of(names_of(table), labels.names, "x") if labels else None
    return order and np.argsort(order).tolist()


def _linear_map(
    gaussian: Gaussian, matrix: Any, vector: Any, name: str, noise: Any
) -> tuple[Any, Any, Any, Labels | None]:
    """Match the matrix's columns to the Gaussian, and the vector and the noise to its rows."""
    rows, names = row_labels(matrix), names_in(labels_of(gaussian))
    if names:
        matrix, _ = matched(matrix, "matrix", Labels(names))
    vector, rows = matched(vector, name, rows)
    if is_frame(noise):
        noise, _ = square_in_order(noise, "noise", names_in(rows))
    elif rows:
        noise, _ = matched(noise, "noise", Labels(rows.names))
    return matrix, vector, noise, rows
