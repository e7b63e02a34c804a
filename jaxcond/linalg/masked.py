"""Eliminate a different set of coordinates in each row."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcond.branching import largest
from jaxcond.errors import poison
from jaxcond.linalg.batching import Broadcasting, with_batch_rank, with_core
from jaxcond.linalg.elimination import eliminate, zero_tangent
from jaxcond.linalg.factoring import Results, Trust
from jaxcond.linalg.indices import Indices
from jaxcond.linalg.products import diagonal, matvec, pad_with_identity, symmetrize
from jaxcond.linalg.rows import balanced, map_rows, scan_rows
from jaxcond.linalg.subsets import Tables, by_subsets, inverts_safely
from jaxcond.linalg.tuning import block_rows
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
    trust: Trust = "check",
) -> Results:
    """Eliminate the coordinates in `mask`, for the residual `values - centre`.

    Results are as for `eliminate`: `log_determinant`, `quadratic` and `weights`; `completed`, the
    values with centre + shift in the gaps; and `variance`, the Schur complement's diagonal, zero
    in the mask. Values outside the mask are never used.
    """
    rank = max(matrix.ndim - 2, mask.ndim - 1, values.ndim - 1, centre.ndim - 1)
    rows = [with_batch_rank(x, 1, rank) for x in (mask, values, centre)]
    return _batched(frozenset(wanted), trust)(with_batch_rank(matrix, 2, rank), *rows)


def masked_schur(matrix: Float[Array, "*#batch d d"], mask: Bool[Array, "*#batch d"]) -> Results:
    """Return the `schur` complement of the coordinates in `mask`, with zeros in their place."""
    size = matrix.shape[-1]
    matrix, rows, columns = jnp.broadcast_arrays(matrix, mask[..., :, None], mask[..., None, :])
    mask = rows[..., 0]
    joint = jnp.block(
        [
            [pad_with_identity(matrix, mask), jnp.where(rows & ~columns, matrix, 0)],
            [jnp.where(~rows & columns, matrix, 0), pad_with_identity(matrix, ~mask)],
        ]
    )
    blocks = Indices.between(0, size), Indices.between(size, 2 * size)
    results = eliminate(joint, ["schur"], blocks=blocks)
    return results | {"schur": results["schur"] * (~rows & ~columns).astype(matrix.dtype)}


@functools.cache
def _batched(wanted: frozenset[str], trust: Trust = "check") -> Broadcasting:
    return Broadcasting(
        functools.partial(_eliminate_batch, wanted, trust, map_rows, map_rows),
        functools.partial(_outline, wanted),
        _density if wanted == DENSITY else functools.partial(_differentiable, wanted),
    )


def _differentiable(wanted: frozenset[str], *arrays: Array) -> Results:
    stored = functools.partial(scan_rows, recompute=False)
    return _eliminate_batch(wanted, "check", stored, scan_rows, *arrays)


@jax.custom_jvp
def _density(*arrays: Array) -> Results:
    return _batched(DENSITY)(*arrays)


@_density.defjvp
def _density_jvp(primals: Any, tangents: Any) -> tuple[Results, Results]:
    """The quadratic form's derivative is a closed form, which spares a loop over the rows."""
    (matrix, *rows), (d_matrix, _, d_values, d_centre) = primals, tangents
    results = _batched(DENSITY | {"weights"})(*primals)
    weights, d_residual = results.pop("weights"), _residual(rows[0], d_values, d_centre)
    changes = {name: zero_tangent(x) for name, x in results.items()}
    changes["quadratic"] = jnp.sum(
        weights * (2 * d_residual - matvec(symmetrize(d_matrix), weights)), -1
    )
    changes["log_determinant"] += jax.jvp(
        lambda matrix: _differentiable(DENSITY - {"quadratic"}, matrix, *rows)["log_determinant"],
        (matrix,),
        (d_matrix,),
    )[1]
    return results, changes


def _outline(wanted: frozenset[str], matrix: Array, *rows: Array) -> Results:
    every = sum((x.sum(-1, matrix.dtype) for x in rows), matrix.sum((-2, -1)))
    vectors = wanted & {"completed", "variance", "weights"}
    results = {name: with_core(every, matrix.shape[-1:] * (name in vectors)) for name in wanted}
    status = {"fault": every.astype(jnp.int8), "rank": every.astype(jnp.int32)}
    return results | status | {"contradictory": every > 0}


def _eliminate_batch(
    wanted: frozenset[str],
    trust: Trust,
    block_loop: Callable[..., Any],
    chunk_loop: Callable[..., Any],
    matrix: Array,
    *rows: Array,
) -> Results:
    size = matrix.shape[-1]
    batch = jnp.broadcast_shapes(matrix.shape[:-2], *(x.shape[:-1] for x in rows))
    count = math.prod(batch)

    def flatten(x: Array, core: tuple[int, ...] = (size,)) -> Array:
        if x.size == math.prod(core) and count:
            return x.reshape(1, *core)
        return jnp.broadcast_to(x, batch + core).reshape(count, *core)

    rows, matrix = tuple(map(flatten, rows)), flatten(matrix, (size, size))
    shared = len(matrix) == 1
    use_subsets = shared and count > 1 and size > 2 and count * size**2 >= MIN_SUBSET_ENTRIES
    # The whole matrix is checked, since the gaps are filled from the entries outside the mask.
    whole = eliminate(
        matrix, ["log_determinant", "inverse_root"] if use_subsets else [], trust=trust
    )

    def padded() -> Results:
        chunk = block_rows(size * size, at_least=16)
        if shared:
            return chunk_loop(functools.partial(_padded, wanted, trust, matrix), rows, chunk)
        return chunk_loop(functools.partial(_padded, wanted, trust), (matrix, *rows), chunk)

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
            return block_loop(on_block, rows, balanced(count, block_rows(size, 512)))

        if trust == "hope":
            results = subsets()
            whole["fault"] = jnp.where(safe, whole["fault"], jnp.int8(Fault.DOUBTFUL))
        else:
            results = lax.cond(largest(~safe), padded, subsets)
    else:
        results = padded()
    results["fault"] = jnp.maximum(results["fault"], whole["fault"])
    for name in wanted:
        results[name] = poison(results[name], whole["fault"] > 0, results[name].ndim - 1)
    return {name: x.reshape(batch + x.shape[1:]) for name, x in results.items()}


def _residual(mask: Array, values: Array, centre: Array) -> Array:
    # Gaps are removed before any arithmetic, or their NaN would reach the gradients.
    return jnp.where(mask, values, centre) - centre


def _padded(
    wanted: frozenset[str], trust: Trust, matrix: Array, mask: Array, values: Array, centre: Array
) -> Results:
    """Factor each row's own matrix, with the identity in place of the gaps."""
    mask, values, centre = jnp.broadcast_arrays(mask, values, centre, matrix[..., 0])[:3]
    needed = wanted - {"completed", "variance"} | ({"weights"} if "completed" in wanted else set())
    residual = _residual(mask, values, centre)
    results = eliminate(
        pad_with_identity(matrix, mask), needed, residual, centre=centre, trust=trust
    )
    results["rank"] -= jnp.sum(~mask, -1, dtype=jnp.int32)
    if "completed" in wanted:
        shift = matvec(symmetrize(matrix), results.pop("weights"))
        results["completed"] = jnp.where(mask, values, centre + shift)
    if "variance" in wanted:
        results["variance"] = diagonal(masked_schur(matrix, mask)["schur"])
    return results


def _by_subsets(wanted: frozenset[str], loop: Any, tables: Tables, *rows: Array) -> Results:
    mask, values, centre = jnp.broadcast_arrays(*rows)
    needed = frozenset("shift" if name == "completed" else name for name in wanted)
    results = by_subsets(needed, loop, tables, mask, _residual(mask, values, centre))
    if "completed" in wanted:
        results["completed"] = jnp.where(mask, values, centre + results.pop("shift"))
    rank = jnp.sum(mask, -1, dtype=jnp.int32)
    return results | {
        "rank": rank,
        "fault": jnp.zeros_like(rank, jnp.int8),
        "contradictory": rank < 0,
    }
