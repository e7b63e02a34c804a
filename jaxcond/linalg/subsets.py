"""Solve with a different principal submatrix of shared, well-conditioned matrices in each row."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcond.linalg.batching import largest
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.products import matmul, pad_with_identity
from jaxcond.linalg.tuning import tuning


def solve_subsets(
    tables: Float[Array, "tables d d"],
    table: Int[Array, " rows"],
    member: Bool[Array, "rows d"],
    rhs: Float[Array, "rows d"],
    loop: Callable[..., Any],
    probes: Float[Array, "tables d d"] | None = None,
) -> dict[str, Array]:
    """Factor each row's submatrix A, which spans at most half the coordinates.

    Returns the `log_determinant` of A and the `weights` A⁻¹ rhs, which are zero outside the subset.
    With `probes`, also the `norms` pᵀA⁻¹p of each column p of the row's probe matrix.
    """
    rows, size = member.shape
    widths = _widths(size // 2)
    # A product with a triangle of ones is a much faster running count than `cumsum`.
    running = matmul(member.astype(jnp.float32), jnp.triu(jnp.ones((size, size), jnp.float32)))
    running = running.astype(jnp.int32)
    count = running[:, -1]
    # Sorted by count, a chunk's rows are padded to little more than their own size.
    numbers = jnp.arange(rows, dtype=jnp.int32)
    order = lax.sort(count * rows + numbers, is_stable=False) % rows

    def on_chunk(table: Array, running: Array, rhs: Array) -> dict[str, Array]:
        branch = jnp.sum(largest(running[:, -1]) > jnp.array(widths[:-1], jnp.int32))
        branches = [functools.partial(_solve, width) for width in widths]
        return lax.switch(branch, branches, tables, probes, table, running, rhs)

    ordered = tuple(_permute(x, order) for x in (table, running, rhs))
    results = loop(on_chunk, ordered, tuning().subset_rows)
    back = jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)
    results = {name: _permute(x, back) for name, x in results.items()}
    return results | {"weights": jnp.where(member, results["weights"], 0)}


def _permute(rows: Array, order: Array) -> Array:
    return rows.at[order].get(unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False)


def _widths(largest_count: int) -> list[int]:
    """Return the padded sizes. Each costs compile time, and each gap costs arithmetic."""
    widths = [4, 8, 16, 24, 32]
    while widths[-1] < largest_count:
        widths.append(2 * widths[-2])
    return [width for width in widths if width < largest_count] + [max(1, largest_count)]


def _solve(
    width: int, tables: Array, probes: Array | None, table: Array, running: Array, rhs: Array
) -> dict[str, Array]:
    size = rhs.shape[-1]
    slots = jnp.arange(width, dtype=jnp.int32)[None, :]
    used = slots < running[:, -1:]
    picked = _first_above(running, slots)
    first = table[:, None] * size + picked
    entries = jnp.take(tables.ravel(), first[:, :, None] * size + picked[:, None, :], mode="clip")
    rhs = jnp.where(used, jnp.take_along_axis(rhs, picked, 1, mode="clip"), 0)
    wanted = ["log_determinant", "weights"] + ([] if probes is None else ["inverse_root"])
    results = eliminate(pad_with_identity(entries, used), wanted, rhs, trusted=True)
    results["weights"] = jnp.take_along_axis(
        results["weights"], jnp.maximum(running - 1, 0), 1, mode="clip"
    )
    if probes is not None:
        columns = jnp.where(used[:, :, None], jnp.take(probes.reshape(-1, size), first, 0, mode="clip"), 0)
        results["norms"] = jnp.sum(matmul(results.pop("inverse_root").mT, columns) ** 2, 1)
    return results


def _first_above(running: Array, slots: Array) -> Array:
    """Return where each row's running count first exceeds each slot, by bisection."""
    size = running.shape[1]
    found = jnp.zeros((len(running), slots.shape[1]), jnp.int32)

    def halve(step: Array, found: Array) -> Array:
        trial = found + (jnp.int32(1 << (steps - 1)) >> step)
        passed = jnp.take_along_axis(running, trial - 1, 1, mode="clip") <= slots
        return jnp.where(passed, trial, found)

    steps = (size - 1).bit_length() or 1
    return jnp.minimum(lax.fori_loop(jnp.int32(0), jnp.int32(steps), halve, found), size - 1)
