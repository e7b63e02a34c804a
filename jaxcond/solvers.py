"""Ways to solve with a kernel matrix. Pass one as `GP(..., solver=)`."""

from jaxcond.gp.solvers.base import Data, Solver
from jaxcond.gp.solvers.exact import Exact
from jaxcond.gp.solvers.inducing import Inducing
from jaxcond.gp.solvers.state_space import StateSpace
from jaxcond.gp.solvers.vecchia import Vecchia

__all__ = ["Data", "Exact", "Inducing", "Solver", "StateSpace", "Vecchia"]
