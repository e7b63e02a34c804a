"""The solvers, and the choice among the exact ones."""

from typing import Any

import numpy as np

from jaxcond.errors import is_traced
from jaxcond.gp.solvers.base import Solver
from jaxcond.gp.solvers.exact import Exact
from jaxcond.gp.solvers.state_space import StateSpace, time_column
from jaxcond.kernels.base import Kernel

# Below this many points a dense solve takes milliseconds, and it compiles sooner.
MIN_STATE_SPACE_ROWS = 600


def choose_solver(kernel: Kernel, X: Any, noise: Any) -> Solver:
    """Return the fastest exact solver."""
    if len(X) < MIN_STATE_SPACE_ROWS or time_column(kernel, X.shape[1]) is None:
        return Exact()
    # Only the dense solver can pivot, which noise-free data may need.
    noise_free = not callable(noise) and not is_traced(noise) and np.any(np.asarray(noise) == 0)
    return Exact() if noise_free and Exact().fits(X) else StateSpace()
