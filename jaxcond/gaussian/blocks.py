"""Block algebra on a covariance matrix."""

from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxcond.boundary import Checked, public, storable
from jaxcond.boundary.inputs import as_floats
from jaxcond.covariance.faults import as_square, eliminated, inspected, inverted
from jaxcond.gaussian import naming
from jaxcond.gaussian.selection import Coordinates
from jaxcond.linalg.indices import Indices

Matrix = Annotated[Float[Array, "*batch d d"], as_square, 2]


@storable
class Blocks(NamedTuple):
    """A matrix split into observed (o) and unobserved (u) rows and columns."""

    oo: Float[Array, "*batch o o"]
    ou: Float[Array, "*batch o u"]
    uo: Float[Array, "*batch u o"]
    uu: Float[Array, "*batch u u"]


def _read_blocks(blocks: Any, *_: Any) -> Blocks:
    blocks = Blocks(*(as_floats(x, name) for x, name in zip(blocks, Blocks._fields, strict=True)))
    o, u = (as_square(getattr(blocks, name), name).shape[-1] for name in ("oo", "uu"))
    if blocks.ou.shape[-2:] != (o, u) or blocks.uo.shape[-2:] != (u, o):
        raise ValueError(
            f"`ou` and `uo` must have shapes (..., {o}, {u}) and (..., {u}, {o}), "
            f"but have shapes {blocks.ou.shape} and {blocks.uo.shape}."
        )
    return blocks


@public(core_ndim=2, match=naming.blocks)
def partition(cov: Matrix, observed: Coordinates) -> Checked[Blocks]:
    """Split a covariance into its four blocks.

    Args:
        cov: Shape (..., D, D).
        observed: Integer indices, which may be traced, a concrete boolean mask, or names of a
            frame's columns. They come in the order given, and the others ascending.
    """
    cov, status = inspected(cov)
    return _blocks(cov, observed.chosen, observed.rest), status


@public(core_ndim=2, match=naming.blocks)
def schur_complement(cov: Matrix, observed: Coordinates) -> Checked[Float[Array, "*batch u u"]]:
    """Return Σ_uu − Σ_uo Σ_oo⁻¹ Σ_ou, for arguments as in `partition`. Σ_oo may be singular."""
    results, status = eliminated(cov, ["schur"], blocks=(observed.chosen, observed.rest))
    return results["schur"], status


@public(core_ndim=2)
def block_inverse(blocks: Annotated[Blocks, _read_blocks, 2]) -> Checked[Blocks]:
    """Return the blocks of the inverse Λ of a positive definite matrix.

    With S the Schur complement, Λ_uu = S⁻¹ and Λ_uo = −S⁻¹ Σ_uo Σ_oo⁻¹.
    """
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in blocks))
    oo, ou, uo, uu = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in blocks)
    remedy = "`condition` and `schur_complement` accept a singular covariance."
    inverse, status = inverted(jnp.block([[oo, ou], [uo, uu]]), "covariance", remedy)
    count, size = oo.shape[-1], inverse.shape[-1]
    return _blocks(inverse, Indices.between(0, count), Indices.between(count, size)), status


def _blocks(matrix: Array, o: Indices, u: Indices) -> Blocks:
    return Blocks(*(rows.block(matrix, columns) for rows in (o, u) for columns in (o, u)))
