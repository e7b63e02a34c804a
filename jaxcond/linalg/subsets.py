"""With one matrix for all rows, factor only the smaller of two blocks in each row.

Those are the matrix's block in the row's mask, and its inverse's block outside the mask.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxcond.branching import largest
from jaxcond.linalg.elimination import eliminate
from jaxcond.linalg.factoring import Results
from jaxcond.linalg.products import diagonal, gram_of, matmul, pad_with_identity
from jaxcond.linalg.rows import RowFunction
from jaxcond.linalg.tolerances import epsilon
from jaxcond.linalg.tuning import Block, by_platform, tuning

# The fraction of the dtype's digits that the inverse may cost before every row is factored whole.
MAX_DIGITS_LOST = 0.35
# Inverting the blocks holds about this many times the memory of solving with them.
INVERSE_COPIES = 6


class Tables(NamedTuple):
    """The shared matrix, and what its one factorisation gives."""

    matrix: Float[Array, "d d"]
    inverse_root: Float[Array, "d d"]
    log_determinant: Float[Array, ""]


def inverts_safely(
    variance: Array | np.ndarray, precision: Array | np.ndarray, dtype: DTypeLike
) -> Array | np.bool_:
    """Going through the inverse loses the product of the diagonals, even if a block is benign."""
    return (variance * precision < epsilon(dtype) ** -MAX_DIGITS_LOST).all()


def by_subsets(
    wanted: frozenset[str],
    loop: RowFunction,
    tables: Tables,
    mask: Bool[Array, "rows d"],
    residual: Float[Array, "rows d"],
) -> Results:
    """Eliminate each row's block A, looping over chunks of rows with `loop`.

    Results are as for `eliminate_masked`, with the `shift` of the gaps. `inverse_sum` adds up
    every row's A⁻¹.
    """
    matrix, size = tables.matrix, len(tables.matrix)
    inverse = gram_of(tables.inverse_root.T)
    few_gaps = 2 * jnp.sum(mask, -1, keepdims=True) >= size
    pull = matmul(residual, inverse)
    solved = _solve_sorted(
        wanted,
        loop,
        jnp.stack([matrix, inverse]),
        few_gaps[:, 0].astype(jnp.int32),
        mask ^ few_gaps,
        jnp.where(few_gaps, pull, residual),
    )
    solution = jnp.where(mask ^ few_gaps, solved.get("weights", 0), 0)

    def quadratic() -> Array:
        whitened = matmul(residual - solution, tables.inverse_root)
        return jnp.sum(jnp.where(few_gaps, whitened**2, residual * solution), -1)

    def inverse_sum() -> Array:
        direct, gaps = solved["inverse_sum"].sum(0)
        count = few_gaps.sum().astype(matrix.dtype)
        return direct + count * inverse - matmul(inverse, matmul(gaps, inverse))

    formulas = {
        "log_determinant": lambda: (
            solved["log_determinant"] + jnp.where(few_gaps[:, 0], tables.log_determinant, 0)
        ),
        "quadratic": quadratic,
        "weights": lambda: jnp.where(
            few_gaps, jnp.where(mask, pull - matmul(solution, inverse), 0), solution
        ),
        "shift": lambda: jnp.where(few_gaps, -solution, matmul(solution, matrix)),
        "variance": lambda: jnp.where(
            mask, 0, jnp.where(few_gaps, solved["norms"], diagonal(matrix)[None] - solved["norms"])
        ),
        "inverse_sum": inverse_sum,
    }
    return {name: formulas[name]() for name in sorted(wanted)}


def subset_rows(wanted: frozenset[str], size: int, dtype: DTypeLike) -> int:
    """Return how many rows are padded to one size, which may reach half of the columns."""
    copies = INVERSE_COPIES if wanted & {"variance", "inverse_sum"} else 1
    block = Block(copies * (size // 2) ** 2, dtype)
    return min(tuning().subset_rows, block.rows(tuning().subset_bytes))


def _solve_sorted(
    wanted: frozenset[str],
    loop: RowFunction,
    tables: Float[Array, "2 d d"],
    table: Int[Array, " rows"],
    member: Bool[Array, "rows d"],
    rhs: Float[Array, "rows d"],
) -> Results:
    """Sort the rows by count, so that a chunk's blocks need little padding."""
    rows, size = member.shape
    widths = _widths(size // 2)
    # A product with a triangle of ones is a much faster running count than `cumsum`.
    running = matmul(member.astype(jnp.float32), jnp.triu(jnp.ones((size, size), jnp.float32)))
    running = running.astype(jnp.int32)
    numbers = jnp.arange(rows, dtype=jnp.int32)
    order = lax.sort(running[:, -1] * rows + numbers, is_stable=False) % rows

    def on_chunk(table: Array, running: Array, rhs: Array) -> Results:
        branch = jnp.sum(largest(running[:, -1]) > jnp.array(widths[:-1], jnp.int32))
        branches = [functools.partial(_solve, wanted, width) for width in widths]
        return lax.switch(branch, branches, tables, table, running, rhs)

    ordered = tuple(_permute(x, order) for x in (table, running, rhs))
    results = by_platform(
        lambda: min(rows, subset_rows(wanted, size, rhs.dtype)),
        functools.partial(loop, on_chunk, ordered),
    )
    back = jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)
    return {name: x if name == "inverse_sum" else _permute(x, back) for name, x in results.items()}


def _permute(rows: Array, order: Array) -> Array:
    return rows.at[order].get(
        unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _widths(largest_count: int) -> list[int]:
    """Return the padded sizes. Each costs compile time, and each gap costs arithmetic."""
    widths = [4, 8, 16, 24, 32]
    while widths[-1] < largest_count:
        widths.append(2 * widths[-2])
    return [width for width in widths if width < largest_count] + [max(1, largest_count)]


def _solve(
    wanted: frozenset[str], width: int, tables: Array, table: Array, running: Array, rhs: Array
) -> Results:
    size = rhs.shape[-1]
    slots = jnp.arange(width, dtype=jnp.int32)[None, :]
    used = slots < running[:, -1:]
    picked = _first_above(running, slots)
    first = table[:, None] * size + picked
    places = first[:, :, None] * size + picked[:, None, :]
    block = pad_with_identity(jnp.take(tables.ravel(), places, mode="clip"), used)
    rhs = jnp.where(used, jnp.take_along_axis(rhs, picked, 1, mode="clip"), 0)
    needs = {
        "log_determinant": "log_determinant",
        "variance": "inverse_root",
        "inverse_sum": "inverse",
    }
    results = eliminate(
        block, {needs.get(name, "weights") for name in wanted}, rhs, assume_definite=True
    )
    if "weights" in results:
        slot = jnp.maximum(running - 1, 0)
        results["weights"] = jnp.take_along_axis(results["weights"], slot, 1, mode="clip")
    if "variance" in wanted:
        probes = jnp.vstack([tables[0], jnp.eye(size, dtype=tables.dtype)])
        columns = jnp.where(used[:, :, None], jnp.take(probes, first, 0, mode="clip"), 0)
        results["norms"] = jnp.sum(matmul(results.pop("inverse_root").mT, columns) ** 2, 1)
    if "inverse_sum" in wanted:
        inverse = jnp.where(used[:, None, :], results.pop("inverse"), 0)
        sums = (
            jnp.zeros(tables.size, tables.dtype).at[places].add(inverse, mode="promise_in_bounds")
        )
        results["inverse_sum"] = sums.reshape(1, *tables.shape)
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
