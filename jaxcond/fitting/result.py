"""What a fit returns, and how it shows its progress."""

from typing import Any

import equinox as eqx
import numpy as np
from tqdm import tqdm

from jaxcond.boundary import Module, is_traced
from jaxcond.fitting.report import parameter_rows

# A fit that ends sooner than this many seconds shows no progress bar.
QUIET_SECONDS = 5


class Fit(Module):
    """A fitted model, in the caller's units. It prints as a table.

    Attributes:
        model: A `GP` from `fit`, or a `Gaussian` from `fit_gaussian`.
        log_likelihood: The model's log-likelihood on the data.
        converged: Whether the run met its convergence test before its last allowed step.
        history: The best objective after each evaluation, in the run that gave the model.
        notes: What a reader should know, such as a parameter that ran off to a limit.
        steps: How many steps all the runs took, if there were several or `history` is padded.
            Under a transform they are not counted, and this is 0.
    """

    model: Any
    log_likelihood: Any
    converged: Any
    history: Any
    notes: tuple[str, ...] = eqx.field(static=True, default=())
    steps: int | None = eqx.field(static=True, default=None)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.log_likelihood):
            return f"Fit(a batch of shape {np.shape(self.log_likelihood)})"
        state = "converged" if self.converged else "did NOT converge"
        steps = len(self.history) if self.steps is None else self.steps
        state += f" in {steps} steps" if steps else ""
        rows = [("log-likelihood", f"{self.log_likelihood:.4f} ({state})")]
        rows += parameter_rows(self.model)
        width = max(len(name) for name, _ in rows)
        table = [f"{name:{width}}  {value}" for name, value in rows]
        return "\n".join(table + [f"Note: {note}" for note in self.notes])


class Progress(tqdm):
    """A progress bar that counts its steps even while it is hidden."""

    steps = 0

    def update(self, n: Any = 1) -> bool | None:
        self.steps += n
        return super().update(n)


def progress_bar(progress: bool | None) -> Progress:
    """Return a counter of steps, which by default appears on long runs in a terminal only."""
    delay = 0 if progress else QUIET_SECONDS
    hidden = None if progress is None else not progress  # with None, tqdm asks for a terminal
    return Progress(desc="fit", unit=" steps", delay=delay, disable=hidden, leave=False)
