"""Block algebra on a covariance matrix."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcond.covariance.base import as_square, inspected
from jaxcond.covariance.dense import Dense, invert
from jaxcond.errors import checked
from jaxcond.gaussian.selection import Selection, select
from jaxcond.inputs import as_floats, promote
from jaxcond.linalg.indices import Indices
from jaxcond.precision import in_precision


class Blocks(NamedTuple):
    """A matrix split into observed (o) and unobserved (u) rows and columns."""

    oo: Float[Array, "*batch o o"]
    ou: Float[Array, "*batch o u"]
    uo: Float[Array, "*batch u o"]
    uu: Float[Array, "*batch u u"]


def partition(cov: Any, observed: Any) -> Blocks:
    """Split a covariance into its four blocks.

    Args:
        cov: Shape (..., D, D).
        observed: Integer indices, which may be traced, or a concrete boolean mask. The observed
            coordinates come in the order given, and the others ascending.
    """
    cov = as_square(cov, "cov")
    return _partition(cov, select(observed, cov.shape[-1]))


def schur_complement(cov: Any, observed: Any) -> Float[Array, "*batch u u"]:
    """Return Σ_uu − Σ_uo Σ_oo⁻¹ Σ_ou, for arguments as in `partition`. Σ_oo may be singular."""
    cov = as_square(cov, "cov")
    selection = select(observed, cov.shape[-1])
    return in_precision(_schur_complement, cov, selection, like=cov, keep=False)


def block_inverse(blocks: Blocks) -> Blocks:
    """Return the blocks of the inverse Λ of a positive definite matrix.

    With S the Schur complement, Λ_uu = S⁻¹ and Λ_uo = −S⁻¹ Σ_uo Σ_oo⁻¹.
    """
    blocks = Blocks(*(as_floats(x, name) for x, name in zip(blocks, Blocks._fields, strict=True)))
    o, u = (as_square(getattr(blocks, name), name).shape[-1] for name in ("oo", "uu"))
    if blocks.ou.shape[-2:] != (o, u) or blocks.uo.shape[-2:] != (u, o):
        raise ValueError(
            f"`ou` and `uo` must have shapes (..., {o}, {u}) and (..., {u}, {o}), "
            f"but have shapes {blocks.ou.shape} and {blocks.uo.shape}."
        )
    return in_precision(_block_inverse, blocks, like=blocks, keep=False)


def _blocks(matrix: Array, o: Indices, u: Indices) -> Blocks:
    return Blocks(*(rows.block(matrix, columns) for rows in (o, u) for columns in (o, u)))


@checked
def _partition(cov: Array, selection: Selection) -> Blocks:
    return selection.guard(_blocks(inspected(cov), selection.chosen, selection.rest))


@checked
def _schur_complement(cov: Array, selection: Selection) -> Array:
    results = Dense(cov).eliminated(["schur"], blocks=(selection.chosen, selection.rest))
    return selection.guard(results["schur"])


@checked
def _block_inverse(blocks: Blocks) -> Blocks:
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in blocks))
    oo, ou, uo, uu = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in promote(*blocks))
    remedy = "`condition` and `schur_complement` accept a singular covariance."
    inverse = invert(jnp.block([[oo, ou], [uo, uu]]), "covariance", remedy)
    count, size = oo.shape[-1], inverse.shape[-1]
    return _blocks(inverse, Indices.between(0, count), Indices.between(count, size))
