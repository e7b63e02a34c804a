"""The marginal likelihood."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcond.boundary import Checked, public
from jaxcond.gaussian.density import LOG_2PI
from jaxcond.gp.centring import centred
from jaxcond.gp.means import frame_of
from jaxcond.gp.model import GP, Rows, as_problem, check_resolved, ready, to_data
from jaxcond.gp.solvers.base import Data, Solver
from jaxcond.kernels.base import Constant, Kernel, Product
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import gram_of
from jaxcond.linalg.tolerances import power_of_two


def log_marginal_likelihood(gp: GP, X: Any, y: Any) -> Float[Array, ""]:
    """Return log N(y; mean(X), kernel(X, X) + noise).

    With a `Trend` this is the restricted likelihood: the density of y projected orthogonally off
    the trend's basis, which does not depend on the units of X. With `Inducing` it is a lower bound.

    Args:
        gp: The model.
        X: Shape (n,) or (n, d).
        y: Shape (n,) or (n, 1). A row whose target is NaN is left out.
    """
    gp, rows, _ = centred(*as_problem(gp, X, y))
    return likelihood(*ready(gp, rows, keeps_points=False), rows.X.dtype)


@public(process=True)
def likelihood(gp: GP, rows: Rows, given: np.dtype) -> Checked[Float[Array, ""]]:
    """Return the log marginal likelihood of a model and rows that are `ready`."""
    data, status = to_data(gp, rows, given, frame_of(rows.X, rows.y))
    kernel, data, log_unit = _in_own_units(gp, data)
    score, unresolved = gp.solver.score(kernel, data)
    count = jnp.sum(data.present, dtype=jnp.int32)
    if data.columns.shape[1] > 1:
        basis = eliminate(gram_of(data.columns[:, 1:]), ["log_determinant"])
        score, count = score + basis["log_determinant"] / 2, count - basis["rank"]
    status += gp.solver.check_data(data)
    status += check_resolved(unresolved | ~jnp.isfinite(score), score.dtype)
    return score - (LOG_2PI / 2 + log_unit) * count.astype(score.dtype), status


def _in_own_units(gp: GP, data: Data) -> tuple[Kernel, Data, Array | float]:
    """In float32, measure the targets in about their prior deviation, and give its logarithm.

    Derivatives hold squares of variances, which would leave float32's range for picoamperes.
    """
    kernel = gp.kernel
    # A user's own `solve` may look inside the kernel, so it gets that as it is.
    if data.X.dtype != jnp.float32 or type(gp.solver).solve is not Solver.solve:
        return kernel, data, 0
    variance = jnp.max(kernel.diagonal(data.X) + data.noise, where=data.present, initial=0)
    factor = 1 / power_of_two(jnp.sqrt(lax.stop_gradient(variance)))
    columns = jnp.hstack([factor * data.columns[:, :1], data.columns[:, 1:]])
    data = data._replace(columns=columns, noise=jnp.where(data.present, factor**2 * data.noise, 1))
    return Product((Constant(factor**2), kernel)), data, -jnp.log(factor)
