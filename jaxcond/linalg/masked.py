"""Eliminate a different set of coordinates in each row."""

import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxcond.branching import largest, nan_where
from jaxcond.linalg.batching import Broadcasting, as_rows, with_batch_rank, with_core
from jaxcond.linalg.elimination import eliminate, zero_tangent
from jaxcond.linalg.factoring import Request, Results, no_faults
from jaxcond.linalg.indices import Blocks, Indices
from jaxcond.linalg.products import diagonal, matvec, pad_with_identity, symmetrize
from jaxcond.linalg.rows import RowFunction, map_rows, scan_rows
from jaxcond.linalg.subsets import Tables, by_subsets, inverts_safely
from jaxcond.linalg.tuning import Block
from jaxcond.linalg.validity import Fault

# Below this many entries in all the padded matrices, the subset route does not repay compiling it.
MIN_SUBSET_ENTRIES = 2**17
DENSITY = frozenset({"log_determinant", "quadratic"})


def eliminate_masked(
    matrix: Float[Array, "*#batch d d"],
    wanted: Iterable[str],
    mask: Bool[Array, "*#batch d"],
    values: Float[Array, "*#batch d"],
    centre: Float[Array, "*#batch d"],
    flag_doubt: bool = False,
) -> Results:
    """Eliminate the coordinates in `mask`, for the residual `values - centre`.

    Results are as for `eliminate`: `log_determinant`, `quadratic` and `weights`; `completed`, the
    values with centre + shift in the gaps; and `variance`, the Schur complement's diagonal, zero
    in the mask. Values outside the mask are never used.
    """
    rank = max(matrix.ndim - 2, mask.ndim - 1, values.ndim - 1, centre.ndim - 1)
    rows = [with_batch_rank(x, 1, rank) for x in (mask, values, centre)]
    request = Request(frozenset(wanted), flag_doubt=flag_doubt)
    return _batched(request, with_batch_rank(matrix, 2, rank), *rows)


def masked_schur(matrix: Float[Array, "*#batch d d"], mask: Bool[Array, "*#batch d"]) -> Results:
    """Return the `schur` complement of the coordinates in `mask`, with zeros in their place."""
    joint, blocks = side_by_side(matrix, mask, ~mask, pad_with_identity(matrix, ~mask))
    results = eliminate(joint, ["schur"], blocks=blocks)
    gaps = jnp.broadcast_to(~mask[..., :, None] & ~mask[..., None, :], results["schur"].shape)
    return results | {"schur": results["schur"] * gaps.astype(matrix.dtype)}


def side_by_side(matrix: Array, mask: Array, rest: Array, corner: Array) -> tuple[Array, Blocks]:
    """Return [[A, Bᵀ], [B, corner]] and its blocks, for A in `mask` and the rows of B in `rest`.

    Every block is padded to the size of the matrix, so all masks share one shape.
    """
    size, inside = matrix.shape[-1], rest[..., :, None] & mask[..., None, :]
    cross, mirrored = jnp.where(inside, matrix, 0), jnp.where(inside.mT, matrix, 0)
    joint = jnp.block([[pad_with_identity(matrix, mask), mirrored], [cross, corner]])
    return joint, (Indices.between(0, size), Indices.between(size, 2 * size))


def _batched(request: Request, *arrays: Array) -> Results:
    rule = _density if request.wanted == DENSITY else _differentiable
    return Broadcasting(_eliminate_batch, _outline, rule, (request,))(*arrays)


def _differentiable(request: Request, *arrays: Array) -> Results:
    return _eliminate_batch(Request(request.wanted), *arrays, differentiable=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _density(request: Request, *arrays: Array) -> Results:
    return _batched(Request(DENSITY), *arrays)


@_density.defjvp
def _density_jvp(request: Request, primals: PyTree, tangents: PyTree) -> tuple[Results, Results]:
    """The quadratic form's derivative is a closed form, which spares a loop over the rows."""
    (matrix, *rows), (d_matrix, _, d_values, d_centre) = primals, tangents
    results = _batched(Request(DENSITY | {"weights"}), *primals)
    weights, d_residual = results.pop("weights"), _residual(rows[0], d_values, d_centre)
    changes: PyTree = {name: zero_tangent(x) for name, x in results.items()}
    changes["quadratic"] = jnp.sum(
        weights * (2 * d_residual - matvec(symmetrize(d_matrix), weights)), -1
    )
    determinant = functools.partial(_differentiable, Request(DENSITY - {"quadratic"}))
    _, slopes = jax.jvp(lambda matrix: determinant(matrix, *rows), (matrix,), (d_matrix,))
    changes["log_determinant"] += slopes["log_determinant"]
    return results, changes


def _outline(request: Request, matrix: Array, *rows: Array) -> Results:
    every = sum((x.sum(-1, matrix.dtype) for x in rows), matrix.sum((-2, -1)))
    cores = {name: () if name in DENSITY else matrix.shape[-1:] for name in sorted(request.wanted)}
    return {name: with_core(every, core) for name, core in cores.items()} | no_faults(every, every)


def _eliminate_batch(
    request: Request, matrix: Array, *rows: Array, differentiable: bool = False
) -> Results:
    wanted, _, flag_doubt = request
    chunk_loop: RowFunction = scan_rows if differentiable else map_rows
    block_loop = functools.partial(scan_rows, recompute=False) if differentiable else map_rows
    size = matrix.shape[-1]
    batch = jnp.broadcast_shapes(matrix.shape[:-2], *(x.shape[:-1] for x in rows))
    count = math.prod(batch)

    def flatten(x: Array) -> Array:
        own = x.shape[: len(batch)]
        return as_rows(x, own if math.prod(own) == 1 and count else batch)

    rows, matrix = tuple(map(flatten, rows)), flatten(matrix)
    shared = len(matrix) == 1
    use_subsets = shared and count > 1 and size > 2 and count * size**2 >= MIN_SUBSET_ENTRIES
    # The whole matrix is checked, since the gaps are filled from the entries outside the mask.
    whole = eliminate(
        matrix, ["log_determinant", "inverse_root"] if use_subsets else [], flag_doubt=flag_doubt
    )

    def padded() -> Results:
        width = 2 * size if "variance" in wanted else size  # see `masked_schur`
        chunk = Block(width * width, matrix.dtype, at_least=16)
        if shared:
            return chunk_loop(functools.partial(_padded, request, matrix), rows, chunk)
        return chunk_loop(functools.partial(_padded, request), (matrix, *rows), chunk)

    if use_subsets:
        tables = Tables(
            symmetrize(matrix[0]), whole["inverse_root"][0], whole["log_determinant"][0]
        )
        precision = jnp.sum(tables.inverse_root**2, -1)
        safe = (whole["rank"][0] == size) & inverts_safely(
            diagonal(matrix[0]), precision, matrix.dtype
        )

        def subsets() -> Results:
            on_block = functools.partial(_by_subsets, wanted, chunk_loop, tables)
            return block_loop(on_block, rows, Block(size, matrix.dtype, at_least=512))

        if flag_doubt:
            results = subsets()
            whole["fault"] = jnp.where(safe, whole["fault"], jnp.int8(Fault.DOUBTFUL))
        else:
            results = lax.cond(largest(~safe), padded, subsets)
    else:
        results = padded()
    results["fault"] = jnp.maximum(results["fault"], whole["fault"])
    for name in sorted(wanted):
        results[name] = nan_where(whole["fault"] > 0, results[name], results[name].ndim - 1)
    return {name: x.reshape(batch + x.shape[1:]) for name, x in results.items()}


def _residual(mask: Array, values: Array, centre: Array) -> Array:
    # Gaps are removed before any arithmetic, or their NaN would reach the gradients.
    return jnp.where(mask, values, centre) - centre


def _padded(request: Request, matrix: Array, *rows: Array) -> Results:
    """Factor each row's own matrix, with the identity in place of the gaps."""
    wanted, _, flag_doubt = request
    mask, values, centre, _ = jnp.broadcast_arrays(*rows, matrix[..., 0])
    needed = wanted - {"completed", "variance"} | ({"weights"} if "completed" in wanted else set())
    residual = _residual(mask, values, centre)
    results = eliminate(
        pad_with_identity(matrix, mask), needed, residual, centre=centre, flag_doubt=flag_doubt
    )
    results["rank"] -= jnp.sum(~mask, -1, dtype=jnp.int32)
    if "completed" in wanted:
        shift = matvec(symmetrize(matrix), results.pop("weights"))
        results["completed"] = jnp.where(mask, values, centre + shift)
    if "variance" in wanted:
        results["variance"] = diagonal(masked_schur(matrix, mask)["schur"])
    return results


def _by_subsets(wanted: frozenset[str], loop: RowFunction, tables: Tables, *rows: Array) -> Results:
    mask, values, centre = jnp.broadcast_arrays(*rows)
    needed = frozenset("shift" if name == "completed" else name for name in wanted)
    results = by_subsets(needed, loop, tables, mask, _residual(mask, values, centre))
    if "completed" in wanted:
        results["completed"] = jnp.where(mask, values, centre + results.pop("shift"))
    rank = jnp.sum(mask, -1, dtype=jnp.int32)
    return results | no_faults(rank, rank)
