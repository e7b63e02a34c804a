"""The solvers, and the choice among the exact ones."""

from typing import Any

import numpy as np

from jaxcond.errors import is_eager, is_traced
from jaxcond.gp.solvers.base import Solver
from jaxcond.gp.solvers.exact import Exact
from jaxcond.gp.solvers.state_space import StateSpace, time_column, variance_at
from jaxcond.kernels.base import Kernel
from jaxcond.linalg.tolerances import resolution

# Below this many points a dense solve takes milliseconds, and it compiles sooner.
MIN_STATE_SPACE_ROWS = 600


def choose_solver(kernel: Kernel, X: Any, noise: Any) -> Solver:
    """Return the fastest exact solver."""
    if len(X) < MIN_STATE_SPACE_ROWS or time_column(kernel, X.shape[1]) is None:
        return Exact()
    if callable(noise) or is_traced(noise) or not Exact().fits(X):
        return StateSpace()
    # Only the dense solver can pivot, which data with next to no noise may need.
    signal = float(variance_at(kernel, X[-1:])) if is_eager(kernel, X) else 0
    noise_free = np.any(np.asarray(noise) <= resolution(len(X), X.dtype) * signal)
    return Exact() if noise_free else StateSpace()
