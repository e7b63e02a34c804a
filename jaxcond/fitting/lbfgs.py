"""optax's L-BFGS directions, with a line search that needs one evaluation a step.

`python -m bench line_search` compares it with the line searches in optax.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from jaxcond.branching import select_members
from jaxcond.fitting.descent import GradientMethod, Scalar, State, Vector
from jaxcond.linalg.products import matvec
from jaxcond.linalg.tolerances import epsilon

# The constants of Wolfe's conditions.
SUFFICIENT_DECREASE, SUFFICIENT_FLATTENING = 1e-4, 0.9
# A longer step, in any coordinate, can leap from a slope onto a plateau.
MAX_MOVE = 2.0
MAX_BACKTRACKS = 10
# A guess at the Hessian covers this many coordinates at most, as each costs an evaluation.
MAX_PRECONDITIONED = 64
# A search that rounding stops has converged if it expected to gain less than this many nats.
NEGLIGIBLE_GAIN = 0.05


def _directions(point: Vector) -> optax.GradientTransformation:
    return optax.scale_by_lbfgs(memory_size=min(20, 2 * len(point) + 1))


class _Line(NamedTuple):
    """A search along one direction. Vectors are in the coordinates that `root` defines."""

    direction: Vector
    first_slope: Array  # along the direction, where the line began
    size: Array  # of the next step, in directions
    position: Vector  # of the best point
    gradient: Vector  # there
    gain: Array  # since the line began
    backtracks: Array
    calm: Array  # whether the line before gained next to nothing
    curvature: optax.OptState


class LBFGS(GradientMethod):
    """Every lower point is kept, and the direction changes where the slope has flattened.

    Attributes:
        tolerance: Stop when steps gain, and expect to gain, less than this.
        root: A symmetric guess at the inverse square root of the Hessian's leading block.
    """

    tolerance: Scalar
    root: Vector

    @staticmethod
    def unscaled(tolerance: float, start: Vector) -> "LBFGS":
        """Return the method with no guess. The identity shares its compiled code with a guess."""
        return LBFGS(tolerance, np.eye(min(len(start), MAX_PRECONDITIONED), dtype=start.dtype))

    def _scaled(self, vector: Vector) -> Vector:
        return vector.at[: len(self.root)].set(matvec(self.root, vector[: len(self.root)]))

    def initial(self, point: Vector) -> _Line:
        zeros, zero = jnp.zeros_like(point), jnp.zeros((), point.dtype)
        memory = _directions(point).init(point)
        return _Line(zeros, zero, zero, zeros, zeros, zero, jnp.int32(0), jnp.array(False), memory)

    def advance(self, state: State, value: Array, gradient: Vector) -> State:
        line, gradient = state.memory, self._scaled(gradient)
        expected = -line.size * jnp.sum(line.gradient * line.direction)
        lower = value < state.value - SUFFICIENT_DECREASE * expected
        flat = jnp.sum(gradient * line.direction) >= SUFFICIENT_FLATTENING * line.first_slope
        point, best, position, gradient = select_members(
            lower,
            (state.trial, value, line.position + line.size * line.direction, gradient),
            (state.point, state.value, line.position, line.gradient),
        )
        gain = line.gain + jnp.where(lower, state.value - value, 0)
        tolerance = jnp.maximum(self.tolerance, epsilon(value.dtype) * abs(best)).astype(best.dtype)

        # Go further along a line that is still steep, or back to the minimum of a parabola.
        shrink = jnp.nan_to_num(expected / (2 * (value - state.value + expected)))
        size = line.size * jnp.where(lower, 3, jnp.clip(shrink, 0.1, 0.5))
        backtracks = jnp.where(lower, line.backtracks, line.backtracks + 1)
        same = line._replace(
            size=size, position=position, gradient=gradient, gain=gain, backtracks=backtracks
        )

        # At a dead end, forget the curvature and try steepest descent.
        stuck = ~lower & ((backtracks >= MAX_BACKTRACKS) | (expected < tolerance))
        curvature = select_members(stuck, _directions(point).init(point), line.curvature)
        uphill, curvature = _directions(point).update(gradient, curvature, position)
        slope, zero = -jnp.sum(gradient * uphill), jnp.zeros_like(best)
        calm = (gain < tolerance) & (-slope < tolerance)
        turned = _Line(
            -uphill, slope, zero + 1, position, gradient, zero, jnp.int32(0), calm, curvature
        )

        turn = (lower & flat) | stuck
        # If a stuck line expected little, rounding hid its gain: that is an optimum, not a failure.
        hidden = stuck & (-line.first_slope < jnp.maximum(NEGLIGIBLE_GAIN, 100 * tolerance))
        converged = (turn & calm & line.calm) | (hidden & line.calm) | ~jnp.any(gradient != 0)
        dead_end = stuck & (gain < tolerance) & (line.curvature.count == 1)
        converged |= dead_end & hidden
        turned = turned._replace(calm=calm | hidden)
        line = select_members(turn, turned, same)
        move = self._scaled(line.direction)
        size = jnp.minimum(line.size, MAX_MOVE / abs(move).max(initial=0))
        converged &= jnp.isfinite(best)
        done = converged | dead_end | jnp.isinf(best)
        return State(point, best, point + size * move, done, converged, line._replace(size=size))
