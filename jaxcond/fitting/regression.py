"""Coordinates for the parameters of a callable mean, whose units only its slopes can tell."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcond.fitting.descent import Vector
from jaxcond.gp.model import Rows
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import gram_of, matmul, matvec
from jaxcond.linalg.tolerances import epsilon

# A mean with more parameters than this, such as a network, keeps the units that it came in.
MAX_REGRESSED = 32
MAX_ROWS = 2000


def regress(
    mean: Callable[[Vector, Array], Array], given: Vector, rows: Rows
) -> tuple[Vector, Float[Array, "p p"], Vector]:
    """Return an origin, axes, and the point at which origin + axes @ point is `given`.

    The origin is a least-squares step from the given parameters. Along each axis, `mean` changes
    by about the spread of the targets, and in a way of its own.
    """
    X, y = (lax.slice_in_dim(x, 0, len(x), 1 + len(x) // MAX_ROWS) for x in rows[:2])
    present = ~jnp.isnan(y)
    weight = lax.rsqrt(jnp.maximum(present.sum(), 1).astype(y.dtype))

    def errors(parameters: Vector) -> Array:
        values = mean(parameters, X)
        return weight * (values - jnp.where(present, y, values))

    slopes, spread = jax.jacfwd(errors)(given), jnp.nanstd(y)
    norms, spread = jnp.linalg.norm(slopes, axis=0), jnp.where(spread > 0, spread, 1)
    # A parameter that has no effect at the start keeps its own size as its unit.
    units = jnp.where(norms > 0, spread / norms, jnp.maximum(1, abs(given)))
    slopes *= (units / spread)[None]
    ridge = jnp.where(norms > 0, epsilon(y.dtype) ** 0.7, 1).astype(y.dtype)
    gram = gram_of(slopes) + jnp.diag(ridge)
    whitening = eliminate(gram, ["inverse_root"], assume_definite=True)["inverse_root"]
    axes, point = units[:, None] * whitening, matvec(matmul(slopes, whitening).T, errors(given))
    point /= spread
    better = jnp.sum(errors(given - matvec(axes, point)) ** 2) < jnp.sum(errors(given) ** 2)
    point = jnp.where(better, point, 0)
    return given - matvec(axes, point), axes, point
