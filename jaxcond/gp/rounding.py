"""What float32 cannot hold of a process's data, and the remedy that the caller has left."""

import jax.numpy as jnp
import numpy as np

from jaxcond.boundary import OK, Status, check
from jaxcond.boundary.precision import widest
from jaxcond.gp.means import Frame
from jaxcond.kernels.base import Kernel, Points, inverse_lengths
from jaxcond.linalg.tolerances import epsilon

# Inputs may be rounded by this share of a lengthscale.
MAX_INPUT_ROUNDING = 0.01
# The widest inputs and targets whose squares float32 holds. Those of targets are summed, and must
# not underflow either. The inputs may be a century in nanoseconds.
MAX_RADIUS, MAX_SPREAD = 2e18, 1e17
BLURRED = "In float32, the inputs are rounded by over 1% of a lengthscale"
KEEP_FLOAT64 = (
    "With x64 off, `jit` rounds a float64 NumPy argument, but not one that it closes over."
)


def way_to_float64() -> str:
    """Say how a process that is computing in float32 can have float64."""
    if widest() == np.float32:
        return 'This device has no float64, but `with jax.default_device("cpu"):` gives that.'
    return "Outside `working_dtype`, a process computes in float64."


def check_rounding(kernel: Kernel, X: Points, given: np.dtype, frame: Frame) -> Status:
    """Check that float32 has not blurred inputs that the caller held in the dtype `given`."""
    if np.float32 not in (given, X.dtype):
        return OK
    share = epsilon(np.float32) / 2 * inverse_lengths(kernel, X) / MAX_INPUT_ROUNDING
    as_rounded = X + frame.origin.X if frame.origin and given == np.float32 else X
    reach = jnp.max(abs(as_rounded), 0, initial=0)
    blurred = share * reach > 1
    # Centring helps only if the points lie further from zero than from each other.
    width = jnp.max(abs(X - frame.centre[None]), 0, initial=0)
    offset = blurred & (2 * share * width < 1)
    if X.dtype == np.float32:
        status, remedy = _check_range(frame), way_to_float64()
    else:
        status, remedy = OK, KEEP_FLOAT64
    return (
        status
        + check(offset.any(), f"{BLURRED}. Centre them, or else use float64. {remedy}")
        + check(blurred.any(), f"{BLURRED}: they span too many, so they need float64. {remedy}")
    )


def _check_range(frame: Frame) -> Status:
    sizes = jnp.append(frame.radius / MAX_RADIUS, frame.spread / MAX_SPREAD)
    least = jnp.append(frame.radius, jnp.where(frame.spread == 0, 1, frame.spread)).min()
    return check(
        jnp.any(jnp.isfinite(sizes) & (sizes > 1)) | (least < 1 / MAX_SPREAD),
        "The data's spread is too large or too small for float32 to hold its square. Change the "
        f"units of `X` or `y`. {way_to_float64()}",
    )
