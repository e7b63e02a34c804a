"""Ways to solve with a kernel matrix. Pass one as `GP(..., solver=)`."""

from jaxcond.gp.solvers.exact import Exact
from jaxcond.gp.solvers.inducing import Inducing
from jaxcond.gp.solvers.state_space import StateSpace
from jaxcond.gp.solvers.vecchia import Vecchia

__all__ = ["Exact", "Inducing", "StateSpace", "Vecchia"]
