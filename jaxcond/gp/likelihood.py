"""The marginal likelihood."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcond.errors import checked, poison
from jaxcond.gaussian.density import LOG_2PI
from jaxcond.gp.means import frame_of
from jaxcond.gp.model import GP, Rows, as_problem, ready, report_unresolved, to_data
from jaxcond.inputs import promote
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import gram_of
from jaxcond.precision import in_precision


def log_marginal_likelihood(gp: GP, X: Any, y: Any) -> Float[Array, ""]:
    """Return log N(y; mean(X), kernel(X, X) + noise).

    With a `Trend` this is the restricted likelihood: the density of y projected orthogonally off
    the trend's basis, which does not depend on the units of X. With `Inducing` it is a lower bound.

    Args:
        gp: The model.
        X: Shape (n,) or (n, d).
        y: Shape (n,) or (n, 1). A row whose target is NaN is left out.
    """
    gp, rows = ready(*as_problem(gp, X, y))
    return in_precision(checked_likelihood, gp, rows, like=rows)


def likelihood(gp: GP, rows: Rows) -> Float[Array, ""]:
    """Return the log marginal likelihood of a model and rows that are `ready`."""
    gp, (X, y, _) = promote(gp, rows)
    data, bad = to_data(gp, rows, frame_of(X, y))
    bad |= gp.solver.report_data(data)
    score, unresolved = gp.solver.score(gp.kernel, data)
    count = jnp.sum(data.present, dtype=jnp.int32)
    if data.columns.shape[1] > 1:
        basis = eliminate(gram_of(data.columns[:, 1:]), ["log_determinant"])
        score, count = score + basis["log_determinant"] / 2, count - basis["rank"]
    bad |= report_unresolved(unresolved | ~jnp.isfinite(score), score.dtype)
    return poison(score - LOG_2PI / 2 * count.astype(score.dtype), bad)


checked_likelihood = checked(likelihood)
