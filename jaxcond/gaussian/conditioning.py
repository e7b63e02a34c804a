"""Conditionals and marginals."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcond.covariance.base import Structure
from jaxcond.covariance.imputed import Imputed
from jaxcond.errors import checked, poison, report
from jaxcond.gaussian.distribution import (
    Gaussian,
    Marginals,
    as_vectors,
    on_data,
    parts,
    report_contradiction,
    report_mean,
    report_values,
)
from jaxcond.gaussian.selection import Selection, select
from jaxcond.inputs import promote
from jaxcond.linalg.products import aligned


def condition(gaussian: Gaussian, observed: Any, values: Any) -> Gaussian:
    """Return the distribution of the other coordinates, ascending, given the observed ones.

    The mean is μ_u + Σ_uo Σ_oo⁻¹ (values − μ_o) and the covariance is the Schur complement.

    Args:
        gaussian: The joint distribution. Σ_oo may be singular if the values are consistent.
        observed: Integer indices in any order, which may be traced, or a concrete boolean mask.
        values: Shape (..., k), in the order of `observed`.
    """
    mean, structure = parts(gaussian)
    selection = select(observed, mean.shape[-1])
    values = as_vectors(values, "values", mean, len(selection.chosen))
    return on_data(_condition, mean, structure, selection, values)


def marginal(gaussian: Gaussian, indices: Any) -> Gaussian:
    """Return the distribution of the coordinates in `indices`, in the order given."""
    mean, structure = parts(gaussian)
    return _marginal(mean, structure, select(indices, mean.shape[-1]))


def impute(gaussian: Gaussian, x: Any) -> Gaussian:
    """Condition each row of `x`, of shape (..., D), on its entries that are not NaN.

    One compiled function serves every pattern of gaps. With a shared covariance, a row's cost
    follows the smaller of its missing and observed counts.

    Returns:
        A Gaussian over all D coordinates, in which the observed ones keep their value and have
        variance 0. Its `mean`, `variance` and samples never build a covariance for each row.
    """
    mean, structure = parts(gaussian)
    result = on_data(_impute, mean, structure, as_vectors(x, "x", mean))
    if structure.dtype != np.float64:
        return result
    # The covariance is computed when it is read, so the model must keep its digits until then.
    return Gaussian(result.mean, Imputed(structure, result.structure.observed))


def leave_one_out(gaussian: Gaussian, x: Any) -> Marginals:
    """Return each coordinate's mean and variance given the others in `x`, of shape (..., D)."""
    mean, structure = parts(gaussian)
    return on_data(_leave_one_out, mean, structure, as_vectors(x, "x", mean))


@checked
def _condition(mean: Array, structure: Structure, selection: Selection, values: Array) -> Gaussian:
    mean, structure, values = promote(mean, structure, values)
    mean, values = aligned(mean, values)
    observed, rest, _ = selection
    centre = observed.take(mean)
    shift, schur, contradictory = structure.split(observed, rest, values - centre, centre)
    bad = report_mean(mean) | report_values(values) | report_contradiction(contradictory)
    return selection.guard(Gaussian(poison(rest.take(mean) + shift, bad, 1), schur))


@checked
def _marginal(mean: Array, structure: Structure, selection: Selection) -> Gaussian:
    mean, structure = promote(selection.chosen.take(mean), structure)
    result = Gaussian(poison(mean, report_mean(mean), 1), structure.marginal(selection.chosen))
    return selection.guard(result)


@checked
def _impute(mean: Array, structure: Structure, x: Array) -> Gaussian:
    mean, structure, x = promote(mean, structure, x)
    mean, x = aligned(mean, x)
    observed = ~jnp.isnan(x)
    completed, contradictory = structure.complete(observed, x, mean)
    infinite = report(jnp.isinf(x).any(-1), "The data hold infinity. Only NaN marks a gap.")
    bad = report_mean(mean) | infinite | report_contradiction(contradictory)
    return Gaussian(poison(completed, bad, 1), Imputed(structure, observed))


@checked
def _leave_one_out(mean: Array, structure: Structure, x: Array) -> Marginals:
    mean, structure, x = promote(mean, structure, x)
    mean, x = aligned(mean, x)
    bad = report_mean(mean) | report_values(x)
    error, variance, contradictory = structure.leave_one_out(x - mean, mean)
    predicted = poison(x - error, bad | report_contradiction(contradictory), 1)
    return Marginals(predicted, jnp.broadcast_to(variance, predicted.shape))
