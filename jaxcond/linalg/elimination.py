"""Block elimination of symmetric matrices: batched, and differentiable to any order."""

import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, PyTree

from jaxcond.linalg.batching import Broadcasting, with_batch_rank, with_core
from jaxcond.linalg.factoring import PER_RESIDUAL, Request, Results, eliminate_rows, no_faults
from jaxcond.linalg.indices import Blocks, Indices, in_order
from jaxcond.linalg.lapack import with_slack
from jaxcond.linalg.products import (
    einsum,
    matmul,
    matvec,
    symmetrize,
    upper_half,
)

# What the derivative of each result is made of. The set is closed, hence any order.
_INGREDIENTS = {
    "log_determinant": {"inverse"},
    "quadratic": {"weights"},
    "shift": {"weights", "gain"},
    "schur": {"gain"},
    "weights": {"inverse"},
    "gain": {"inverse"},
    "inverse": set(),
    "root": {"inverse_root"},
    "inverse_root": set(),
}


def eliminate(
    matrix: Float[Array, "*#batch d d"],
    wanted: Iterable[str],
    residual: Float[Array, "*#batch k"] | None = None,
    *,
    centre: Float[Array, "*#batch k"] | None = None,
    blocks: Blocks | None = None,
    assume_definite: bool = False,
    flag_doubt: bool = False,
) -> Results:
    """Eliminate the block A of the symmetric matrix [[A, Bᵀ], [B, C]].

    Args:
        matrix: A matrix shared along a batch axis is factored once, and the results that depend
            on it alone stay shared.
        wanted: Which results to compute: `log_determinant` of A, `quadratic` rᵀA⁻¹r, `shift`
            BA⁻¹r, `schur` C − BA⁻¹Bᵀ, `weights` A⁻¹r, `gain` BA⁻¹, `inverse` A⁻¹, and `root`,
            a lower triangle L with LLᵀ = A. For a singular A these use a generalised inverse and
            the pseudo-determinant.
        residual: The vector r.
        centre: What was subtracted to get r, which sets the scale of its rounding.
        blocks: The coordinates of A and of C. By default A is the whole matrix.
        assume_definite: Check nothing, since A is symmetric and safely positive definite.
        flag_doubt: Give a nearly singular A a fault, which saves compiling the careful path.

    Returns:
        The wanted results. Unless A is assumed definite, also its `rank`, whether r is
        `contradictory` (outside its range), and a `Fault`; a faulty member's results are NaN.
    """
    size = matrix.shape[-1]
    pivots, rest = blocks or (Indices.between(0, size), Indices.between(size, size))
    zeros = jnp.zeros(len(pivots), matrix.dtype)
    residual, centre = (zeros if x is None else x for x in (residual, centre))
    rank = max(matrix.ndim - 2, residual.ndim - 1, centre.ndim - 1)
    results = _eliminate(
        Request(frozenset(wanted), assume_definite, flag_doubt),
        with_batch_rank(matrix, 2, rank),
        with_batch_rank(residual, 1, rank),
        with_batch_rank(jax.lax.stop_gradient(centre), 1, rank),
        (pivots, rest),
    )
    return {
        name: x if name in PER_RESIDUAL else with_batch_rank(x, x.ndim - rank, matrix.ndim - 2)
        for name, x in results.items()
    }


def is_semidefinite(matrix: Float[Array, "*batch d d"]) -> Bool[Array, "*batch"]:
    """Return whether a symmetric matrix is, to within rounding. This needs no careful path."""
    raised = with_slack(jax.lax.stop_gradient(matrix))
    volume = eliminate(raised, ["log_determinant"], assume_definite=True)["log_determinant"]
    return ~jnp.isnan(volume)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _eliminate(
    request: Request, matrix: Array, residual: Array, centre: Array, blocks: Blocks
) -> Results:
    blocks = jax.tree.map(lambda x: with_batch_rank(x, 1, matrix.ndim - 2), blocks)
    batched = Broadcasting(_eliminate_batch, _outline, _eliminate, (request,))
    return batched(matrix, residual, centre, blocks)


def _outline(
    request: Request, matrix: Array, residual: Array, centre: Array, blocks: Blocks
) -> Results:
    k, u = map(len, blocks)
    own = sum((x.sum(-1, matrix.dtype) for x in jax.tree.leaves(blocks)), matrix.sum((-2, -1)))
    every = own + residual.sum(-1) + centre.sum(-1)
    cores = {"log_determinant": (), "quadratic": (), "shift": (u,), "schur": (u, u)}
    cores |= {"weights": (k,), "gain": (u, k)}
    results = {
        name: with_core(every if name in PER_RESIDUAL else own, cores.get(name, (k, k)))
        for name in sorted(request.wanted)
    }
    return results if request.assume_definite else results | no_faults(own, every)


def _eliminate_batch(
    request: Request, matrix: Array, residual: Array, centre: Array, blocks: Blocks
) -> Results:
    """Flatten the batch: axes that the matrix lacks become right-hand sides of one factor."""
    matrix, (pivots, rest) = _share_blocks(matrix, blocks)
    own = matrix.shape[:-2]
    batch = jnp.broadcast_shapes(own, residual.shape[:-1], centre.shape[:-1])
    shared = [axis for axis, length in enumerate(own) if length == 1]
    order = [axis for axis in range(len(own)) if axis not in shared] + shared
    rows, vectors = math.prod(own), math.prod(batch[axis] for axis in shared)

    def flatten(x: Array) -> Array:
        x = jnp.broadcast_to(x, (*batch, len(pivots))).transpose(*order, len(own))
        return x.reshape(rows, vectors, len(pivots))

    def restore(name: str, x: Array) -> Array:
        if name not in PER_RESIDUAL:
            return x.reshape(own + x.shape[1:])
        x = x.reshape(*(batch[axis] for axis in order), *x.shape[2:])
        return jnp.moveaxis(x, range(len(order)), order)

    centre = (
        centre.reshape(1, 1, len(pivots)) if centre.size == len(pivots) > 0 else flatten(centre)
    )
    matrix = matrix.reshape(rows, *matrix.shape[-2:])
    results = eliminate_rows(request, matrix, flatten(residual), centre, (pivots, rest))
    return {name: restore(name, x) for name, x in results.items()}


def _share_blocks(matrix: Array, blocks: Blocks) -> tuple[Array, Blocks]:
    """If each member has its own coordinates, reorder its matrix so that all have the same."""
    arrays = jax.tree.leaves(blocks)
    if all(math.prod(x.shape[:-1]) == 1 for x in arrays):
        return matrix, jax.tree.map(lambda x: x.reshape(x.shape[-1]), blocks)
    return in_order(matrix, blocks)


def _eliminate_jvp(request: Request, primals: PyTree, tangents: PyTree) -> tuple[Results, Results]:
    """Closed forms, linear in the tangents, so that reverse mode follows by transposition."""
    wanted, (d_matrix, d_residual) = request.wanted, tangents[:2]
    matrix_moves = not isinstance(d_matrix, SymbolicZero)
    moving = wanted if matrix_moves else wanted & PER_RESIDUAL
    needed = wanted.union(*(_INGREDIENTS[name] for name in moving))
    values = _eliminate(request._replace(wanted=needed), *primals)
    results = {name: x for name, x in values.items() if name in wanted or name not in _INGREDIENTS}
    changes: PyTree = {name: zero_tangent(x) for name, x in results.items()}
    if matrix_moves:
        for name, change in _matrix_tangents(values, d_matrix, wanted, *primals[3]).items():
            changes[name] += change
    if not isinstance(d_residual, SymbolicZero):
        rules = {
            "quadratic": lambda: 2 * jnp.sum(values["weights"] * d_residual, -1),
            "shift": lambda: matvec(values["gain"], d_residual),
            "weights": lambda: matvec(values["inverse"], d_residual),
        }
        for name in sorted(wanted & rules.keys()):
            changes[name] += rules[name]()
    return results, changes


_eliminate.defjvp(_eliminate_jvp, symbolic_zeros=True)


def zero_tangent(x: Array) -> Array | np.ndarray:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return jnp.zeros_like(x) if is_float else np.zeros(x.shape, jax.dtypes.float0)


def _matrix_tangents(
    values: Results, d_matrix: Array, wanted: frozenset[str], pivots: Indices, rest: Indices
) -> Results:
    weights, gain, inverse, root, inverse_root = (
        values.get(name, d_matrix)
        for name in ("weights", "gain", "inverse", "root", "inverse_root")
    )
    # Paired with a symmetric matrix, the tangent needs no symmetrising: that saves two passes.
    raw = pivots.block(d_matrix, pivots)
    d_symmetric = symmetrize(d_matrix)
    d_a, d_b = pivots.block(d_symmetric, pivots), rest.block(d_symmetric, pivots)

    def quadratic() -> Array:
        if weights.shape[:-1] == raw.shape[:-2]:
            return -jnp.sum(weights[..., :, None] * weights[..., None, :] * raw, (-2, -1))
        return -jnp.sum(weights * matvec(d_a, weights), -1)

    def schur() -> Array:
        half = matmul(d_b - matmul(gain, d_a) / 2, gain.mT)
        return rest.block(d_symmetric, rest) - half - half.mT

    def whitened() -> Array:
        return upper_half(einsum("...ai,...ab,...bj->...ij", inverse_root, d_a, inverse_root))

    rules = {
        "log_determinant": lambda: jnp.sum(inverse * raw, (-2, -1)),
        "quadratic": quadratic,
        "shift": lambda: matvec(d_b, weights) - matvec(gain, matvec(d_a, weights)),
        "schur": schur,
        "weights": lambda: -matvec(inverse, matvec(d_a, weights)),
        "gain": lambda: matmul(d_b - matmul(gain, d_a), inverse),
        "inverse": lambda: -matmul(inverse, matmul(d_a, inverse)),
        "root": lambda: matmul(d_a, inverse_root) - matmul(root, whitened()),
        "inverse_root": lambda: -matmul(inverse_root, whitened()),
    }
    return {name: rules[name]() for name in sorted(wanted)}
