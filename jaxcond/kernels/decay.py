"""How fast a kernel's correlation decays, measured where its parameters do not say."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

Pair = Callable[[Array, Array], Array]

# The steps along a column that are tried, and from how many of the points.
STEPS, SAMPLED_POINTS = 2.0 ** np.arange(-40, 41), 4
# A step that loses this much correlation is about one lengthscale long.
CLEAR_LOSS = 0.2


def lost_correlation(pair: Pair, X1: Float[Array, "n d"], X2: Float[Array, "n d"]) -> Array:
    """Return one minus the correlation of matching rows, on average."""
    # One call for all three covariances, so that the kernel is compiled once.
    first, second, both = jax.vmap(jax.vmap(pair))(jnp.stack([X1, X2, X1]), jnp.stack([X1, X2, X2]))
    scale = jnp.sqrt(first) * jnp.sqrt(second)
    return 1 - jnp.nanmean(both / scale)


def measured_rates(pair: Pair, X: Float[Array, "n d"]) -> Float[Array, " d"]:
    """Return about one over the lengthscale along each column, or zero if there is none."""
    points, steps = X[:: 1 + len(X) // SAMPLED_POINTS], jnp.asarray(STEPS, X.dtype)

    def along(axis: Array) -> Array:
        lost = jax.vmap(lambda step: lost_correlation(pair, points, points + step * axis[None]))(
            steps
        )
        # For `RBF`, a short step loses half its square in lengthscales.
        return jnp.where(lost > CLEAR_LOSS, jnp.sqrt(2 * lost) / steps, 0).max()

    return lax.stop_gradient(lax.map(along, jnp.eye(X.shape[1], dtype=X.dtype)))
