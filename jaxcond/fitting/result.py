"""What a fit returns, and how it shows its progress."""

from typing import Any

import equinox as eqx
import numpy as np
from tqdm import tqdm

from jaxcond.errors import is_traced
from jaxcond.inputs import is_float
from jaxcond.parameters import parameters

# A fit that ends sooner than this many seconds shows no progress bar.
QUIET_SECONDS = 5
MAX_SHOWN_ENTRIES = 12


class Fit(eqx.Module):
    """A fitted model, in the caller's units. It prints as a table.

    Attributes:
        model: A `GP` from `fit`, or a `Gaussian` from `fit_gaussian`.
        log_likelihood: The model's log-likelihood on the data.
        converged: Whether the run met its convergence test before its last allowed step.
        history: The best objective after each evaluation, in the run that gave the model.
        notes: What a reader should know, such as a parameter that ran off to a limit.
    """

    model: Any
    log_likelihood: Any
    converged: Any
    history: Any
    notes: tuple[str, ...] = eqx.field(static=True, default=())

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.log_likelihood):
            return f"Fit(a batch of shape {np.shape(self.log_likelihood)})"
        state = "converged" if self.converged else "did NOT converge"
        rows = [
            ("log-likelihood", f"{self.log_likelihood:.4f} ({state} in {len(self.history)} steps)")
        ]
        rows += [(p.path, _brief(p.value)) for p in parameters(self.model) if is_float(p.value)]
        width = max(len(name) for name, _ in rows)
        table = [f"{name:{width}}  {value}" for name, value in rows]
        return "\n".join(table + [f"Note: {note}" for note in self.notes])


def progress_bar(progress: bool | None) -> tqdm:
    """Return a counter of steps, which by default appears on long runs only."""
    delay = 0 if progress else QUIET_SECONDS
    return tqdm(desc="fit", unit=" steps", delay=delay, disable=progress is False, leave=False)


def _brief(value: Any) -> str:
    if np.size(value) > MAX_SHOWN_ENTRIES or np.ndim(value) > 1:
        return f"an array of shape {np.shape(value)}"
    return "  ".join(f"{entry:.5g}" for entry in np.ravel(value))
