"""Conditionals."""

from typing import Annotated, Any

import jax.numpy as jnp

from jaxcond.boundary import Checked, check, public
from jaxcond.covariance import Dense, LowRank
from jaxcond.covariance.imputed import Imputed
from jaxcond.gaussian import naming
from jaxcond.gaussian.distribution import (
    Distribution,
    Gaussian,
    Marginals,
    Vectors,
    as_vectors,
    check_consistent,
    check_values,
    read_floats,
)
from jaxcond.gaussian.selection import Coordinates
from jaxcond.linalg.batching import with_batch_rank


@public(match=naming.condition)
def condition(
    gaussian: Distribution, observed: Coordinates, values: Annotated[Any, read_floats, 1] = None
) -> Checked[Gaussian]:
    """Return the distribution of the other coordinates, ascending, given the observed ones.

    The mean is μ_u + Σ_uo Σ_oo⁻¹ (values − μ_o) and the covariance is the Schur complement.

    Args:
        gaussian: The joint distribution. Σ_oo may be singular if the values are consistent.
        observed: Names, integer indices, which may be traced, or a concrete boolean mask. Or, in
            place of both arguments, a dict, a Series or a frame of the values.
        values: Shape (..., k), in the order of `observed`.
    """
    values = as_vectors(values, "values", gaussian.mean, len(observed.chosen))
    centre = observed.chosen.take(gaussian.mean)
    split, status = gaussian.structure.split(
        observed.chosen, observed.rest, values - centre, centre
    )
    status += check_values(values) + check_consistent(split.contradictory)
    return Gaussian(observed.rest.take(gaussian.mean) + split.shift, split.schur), status


@public(match=naming.impute)
def impute(gaussian: Distribution, x: Vectors) -> Checked[Gaussian]:
    """Condition each row of `x`, of shape (..., D), on its entries that are not NaN.

    One compiled function serves every pattern of gaps. With a shared covariance, a row's cost
    follows the smaller of its missing and observed counts.

    Returns:
        A Gaussian over all D coordinates, in the order of the columns of `x`. The observed ones
        keep their value and have variance 0. Its `mean`, `variance` and samples never build a
        covariance for each row.
    """
    x, prior = as_vectors(x, "x", gaussian.mean), gaussian.structure
    (completed, contradictory), status = prior.complete(~jnp.isnan(x), x, gaussian.mean)
    status += check(jnp.isinf(x).any(-1), "The data hold infinity. Only NaN marks a gap.")
    rank = max(x.ndim, len(prior.shape))
    prior = prior if isinstance(prior, LowRank) else Dense(prior.as_matrix())
    observed = with_batch_rank(~jnp.isnan(x), 1, rank - 1)
    covariance = Imputed(prior.expanded(0, rank - len(prior.shape)), observed)
    return Gaussian(completed, covariance), status + check_consistent(contradictory)


@public(core_ndim=1, match=naming.leave_one_out)
def leave_one_out(gaussian: Distribution, x: Vectors) -> Checked[Marginals]:
    """Return each coordinate's mean and variance given the others in `x`, of shape (..., D)."""
    x, mean = as_vectors(x, "x", gaussian.mean), gaussian.mean
    (error, variance, contradictory), status = gaussian.structure.leave_one_out(x - mean, mean)
    status += check_values(x) + check_consistent(contradictory)
    return Marginals(*jnp.broadcast_arrays(x - error, variance)), status
