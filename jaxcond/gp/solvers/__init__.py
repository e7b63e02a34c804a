"""The solvers, and the choice among the exact ones."""

from jaxcond.gp.solvers.base import Solver
from jaxcond.gp.solvers.exact import Exact
from jaxcond.gp.solvers.state_space import StateSpace, time_column
from jaxcond.kernels.base import Kernel, Points

# Below this many points a dense solve takes milliseconds, and it compiles sooner.
MIN_STATE_SPACE_ROWS = 600


def choose_solver(kernel: Kernel, X: Points) -> Solver:
    """Return the fastest exact solver."""
    is_series = len(X) >= MIN_STATE_SPACE_ROWS and time_column(kernel, X.shape[1]) is not None
    return StateSpace() if is_series else Exact()
