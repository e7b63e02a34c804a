"""What float32 cannot hold of a process's data, and the remedy that the caller has left."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcond.boundary import OK, Status, check
from jaxcond.boundary.precision import widest
from jaxcond.gp.means import Frame
from jaxcond.kernels.base import Kernel, Points, inverse_lengths, readers
from jaxcond.linalg.tolerances import epsilon

# Inputs may be rounded by this share of a lengthscale.
MAX_INPUT_ROUNDING = 0.01
# The ranges whose squares float32 holds. Inputs may span a century in nanoseconds. Targets need
# room for a sum of squares.
MIN_RANGE, MAX_INPUT_RANGE, MAX_TARGET_RANGE = 1e-17, 4e18, 1e17
BLURRED = "In float32, the inputs are rounded by over 1% of a lengthscale"
PASS_FLOAT64 = (
    "Under `jit` with x64 off, that means closing over them: a NumPy argument is rounded."
)


def way_to_float64() -> str:
    """Say how a process that is computing in float32 can have float64."""
    if widest() == np.float32:
        return 'This device has no float64, but `with jax.default_device("cpu"):` gives that.'
    return (
        "A process has float64 outside `working_dtype`, but a posterior keeps the dtype that it "
        "was built in."
    )


def check_rounding(kernel: Kernel, X: Points, given: np.dtype, frame: Frame) -> Status:
    """Check that float32 has not blurred inputs that the caller held in the dtype `given`."""
    if np.float32 not in (given, X.dtype):
        return OK
    share = epsilon(np.float32) / 2 * inverse_lengths(kernel, X) / MAX_INPUT_ROUNDING
    as_rounded = X + frame.origin.X if frame.origin and given == np.float32 else X
    blurred = share * jnp.max(abs(as_rounded), 0, initial=0) > 1
    # Centring helps only if the points lie further from zero than from each other.
    offset = blurred & (2 * share * jnp.max(abs(X - frame.centre[None]), 0, initial=0) < 1)
    remedy = way_to_float64() if X.dtype == np.float32 else PASS_FLOAT64
    return check(offset.any(), f"{BLURRED}. Centre them, or else use float64. {remedy}") + check(
        blurred.any(), f"{BLURRED}. They span so many lengthscales as to need float64. {remedy}"
    )


def check_range(kernel: Kernel, X: Points, y: Float[Array, " n"]) -> Status:
    """Check that the dtype holds the data's variances, from which a fit takes its scales."""
    if X.dtype != np.float32:
        return OK
    return check(
        _is_out_of_range(kernel, X, y),
        "The data's range is too large or too small for float32 to hold its square. Change the "
        f"units of `X` or `y`. {way_to_float64()}",
    )


@jax.jit
def _is_out_of_range(kernel: Kernel, X: Points, y: Array) -> Array:
    def is_beyond(values: Array, limit: float) -> Array:
        width = jnp.nanmax(values, 0) - jnp.nanmin(values, 0)
        return jnp.any(jnp.isfinite(width) & (width > limit) | (width > 0) & (width < MIN_RANGE))

    read = (
        is_beyond(X[:, at], MAX_INPUT_RANGE) for _, at in readers(kernel, np.arange(X.shape[1]))
    )
    return functools.reduce(jnp.logical_or, read, is_beyond(y, MAX_TARGET_RANGE))
