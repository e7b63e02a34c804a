"""Fill the gaps in a table on the host, under one Gaussian."""

import jax
import numpy as np
from jaxtyping import Float

from jaxcond.gaussian.conditioning import impute
from jaxcond.gaussian.distribution import Gaussian
from jaxcond.gaussian.sampling import sample

Values = Float[np.ndarray, "n d"]  # with NaN for a gap


def filled(model: Gaussian, values: Values, rng: np.random.Generator | None = None) -> Values:
    """Return a copy with each gap's conditional mean, or with a draw if there is an `rng`."""
    gaps, result = np.isnan(values), values.copy()
    rows = np.flatnonzero(gaps.any(1))
    if len(rows):
        # A column that was constant in training says nothing, even if it varies now.
        known = np.where(np.asarray(model.variance) > 0, values[rows], np.nan)
        given = impute(model, known)
        fill = given.mean if rng is None else sample(jax.random.key(rng.integers(2**31)), given)
        np.place(result, gaps, np.asarray(fill)[gaps[rows]])
    return result
