"""Read an estimator's input as the rest of the library does, and check it as scikit-learn does."""

from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils.validation import check_array, validate_data

from jaxcond.boundary.inputs import read
from jaxcond.boundary.labels import Labels, labels_for, names_in, order_of
from jaxcond.boundary.tables import Table, names_of


def validated(
    estimator: Any, X: Any, labels: Labels | None = None, reset: bool = True, **options: Any
) -> tuple[np.ndarray, Labels | None]:
    """Return the table in float64, and its labels. Those of the fit are given unless `reset`."""
    table = Table(X) if scipy.sparse.issparse(X) else read(X, "X")
    values = check_array(
        table.values, dtype=np.float64, estimator=estimator, input_name="X", **options
    )
    validate_data(estimator, X, "unchecked", reset=reset, skip_check_array=True)
    if order_of(names_of(X), names_in(labels), "X"):  # scikit-learn compares only strings
        raise ValueError("Feature names must be in the same order as they were in fit.")
    return values, labels_for(table._replace(values=values), names_of(X), labels, "X")[1]
