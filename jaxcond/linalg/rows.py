"""Loops over the rows of a batch, a chunk at a time, so that the work stays in the cache."""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool, PyTree

from jaxcond.branching import select_members
from jaxcond.linalg.sharding import map_shards
from jaxcond.linalg.tuning import Block, by_platform, tuning

RowFunction = Callable[..., PyTree]  # takes pytrees whose leaves hold the rows of one chunk


def balanced(count: int, limit: int) -> int:
    """Return the chunk of at most `limit` rows that covers `count` rows with the least overlap."""
    return max(1, math.ceil(count / max(1, math.ceil(count / limit))))


def _row_count(rows: PyTree) -> int:
    """Return the length of the leading axis. Leaves of length one are shared by every row."""
    return jnp.broadcast_shapes(*(leaf.shape[:1] for leaf in jax.tree.leaves(rows)))[0]


def _with_chunk(chunk: int | Block, count: int, loop: Callable[[int], PyTree]) -> PyTree:
    """Call `loop` with the number of rows to take at a time, which is at most `count`."""
    if isinstance(chunk, int):
        return loop(min(chunk, count))
    return by_platform(lambda: balanced(count, chunk.rows()), loop)


def _loop(step: RowFunction, state: PyTree, rows: PyTree, chunk: int, padded: bool) -> PyTree:
    """Scan `step(state, first row, chunk of rows)`, which returns a new state and an output.

    Chunks are read in place, and the last overlaps its neighbour. Reverse mode would then make a
    pass over all the rows for each chunk, so it needs a `padded` copy, which repeats the last row.
    """
    count = _row_count(rows)
    chunks = -(-count // chunk)

    def fold(leaf: Array) -> Array:
        leaf = jnp.broadcast_to(leaf, (count, *leaf.shape[1:]))
        padding = [(0, chunks * chunk - count)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, "edge").reshape(chunks, chunk, *leaf.shape[1:])

    def advance(carry: tuple[Array, PyTree], part: PyTree) -> PyTree:
        start = carry[0] if padded else jnp.minimum(carry[0], count - chunk)
        state, output = step(carry[1], start, part if padded else _read(rows, start, chunk))
        return (start + chunk, state), output

    parts = jax.tree.map(fold, rows) if padded else None
    (_, state), outputs = lax.scan(advance, (jnp.int32(0), state), parts, length=chunks)
    return state, outputs


def map_rows(function: RowFunction, rows: tuple[PyTree, ...], chunk: int | Block) -> PyTree:
    """Apply `function` to chunks of rows without copying them. `scan_rows` is for derivatives."""
    count = _row_count(rows)

    def loop(chunk: int) -> PyTree:
        if count <= chunk:
            return function(*rows)
        body = jax.jit(function)  # traced once, for its shapes and for the loop

        def step(results: PyTree, start: Array, part: PyTree) -> PyTree:
            return _write(results, body(*part), start), None

        return _loop(step, _blank(body, rows, chunk), rows, chunk, padded=False)[0]

    return _with_chunk(chunk, count, loop)


def map_first(function: Callable[..., PyTree], rows: PyTree, count: Array, block: Block) -> PyTree:
    """Map `function` over the first `count` rows or a few more, so that padding costs no time."""
    body = jax.jit(jax.vmap(function))

    def loop(chunk: int) -> PyTree:
        def step(number: Array, results: PyTree) -> PyTree:
            return _write(results, body(*_read(rows, number * chunk, chunk)), number * chunk)

        return lax.fori_loop(0, -(-count // chunk), step, _blank(body, rows, chunk))

    return _with_chunk(block, _row_count(rows), loop)


def scan_rows(
    function: RowFunction, rows: tuple[PyTree, ...], chunk: int | Block, recompute: bool = True
) -> PyTree:
    """Apply `function` to chunks of rows. With `recompute`, reverse mode stores one at a time."""
    count = _row_count(rows)

    def loop(chunk: int) -> PyTree:
        if count <= chunk:
            return function(*rows)
        body = jax.checkpoint(function, prevent_cse=False) if recompute else function
        results = _loop(lambda _, start, part: (None, body(*part)), None, rows, chunk, padded=True)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], results[1])

    return _with_chunk(chunk, count, loop)


def sum_rows(function: RowFunction, rows: tuple[PyTree, ...], chunk: int | Block) -> PyTree:
    """Add up `function(real, *chunk)` over the chunks, where `real` is false for padding.

    Reverse mode stores no intermediate value beyond the current chunk.
    """
    count, body = _row_count(rows), jax.checkpoint(function, prevent_cse=False)

    def loop(chunk: int) -> PyTree:
        if count <= chunk:
            return function(jnp.ones(count, bool), *rows)
        numbers = jnp.arange(chunk, dtype=jnp.int32)

        def step(total: PyTree, start: Array, part: PyTree) -> PyTree:
            return jax.tree.map(jnp.add, total, body(start + numbers < count, *part)), None

        shapes = jax.eval_shape(lambda: body(numbers < count, *_read(rows, 0, chunk)))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return _loop(step, zeros, rows, chunk, padded=True)[0]

    return _with_chunk(chunk, count, loop)


def redo_rows(
    function: RowFunction, rows: PyTree, results: PyTree, redo: Bool[Array, " rows"], chunk: int
) -> PyTree:
    """Overwrite the flagged rows of `results` in place. With no flag set, this costs nothing."""
    chunk = min(chunk, len(redo))

    def step(results: PyTree, start: Array, flags: Array) -> PyTree:
        old = _read(results, start, chunk)

        def recompute() -> PyTree:
            return select_members(flags, function(*_read(rows, start, chunk)), old)

        return _write(results, lax.cond(flags.any(), recompute, lambda: old), start), None

    def redone(state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        return jnp.array(False), _loop(step, state[1], redo, chunk, padded=False)[0]

    # A loop that runs once or never leaves the results where they are, and a branch may copy them.
    return lax.while_loop(lambda x: x[0], redone, (redo.any(), results))[1] if chunk else results


def chunked_under_vmap(function: RowFunction, block: Block) -> RowFunction:
    """Make `jax.vmap` take a block of members at a time, or one where loops are cheap.

    A `while_loop` then runs as long as the slowest member of its chunk, not of the whole batch.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: PyTree, *args: PyTree) -> PyTree:
        def on_shard(shared: PyTree, rows: PyTree) -> PyTree:
            member = jax.vmap(lambda *row: function(*eqx.combine(row, shared)))
            return by_platform(
                lambda: 1 if tuning().loops_are_cheap else min(size, block.rows()),
                functools.partial(map_rows, member, rows),
            )

        rows, shared = eqx.partition(args, tuple(batched))
        results = map_shards(on_shard, shared, rows)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def one_kernel(function: RowFunction) -> RowFunction:
    """Hint that `function`, which holds elementwise work and loops only, is one CPU kernel.

    Its small steps then cost no dispatch, and XLA fuses nothing across its boundary: a
    transposition fused into the arithmetic would stop that from vectorising.

    `function` must not close over arrays: XLA in JAX 0.9 aborts the process if it folds a constant
    operand into the kernel, so every operand has to pass a barrier.
    """
    hint = functools.partial(set_xla_metadata, inlineable="false", xla_cpu_small_call="true")

    def run(args: tuple[PyTree, ...], hinted: bool) -> PyTree:
        if not hinted:
            return function(*args)
        return jax.tree.map(hint, jax.jit(function)(*lax.optimization_barrier(args)))

    return lambda *args: by_platform(lambda: tuning().loops_are_cheap, functools.partial(run, args))


def _blank(function: RowFunction, rows: PyTree, chunk: int) -> PyTree:
    """Return zeros in place of the results for all the rows."""
    shapes = jax.eval_shape(lambda: function(*_read(rows, 0, chunk)))
    return jax.tree.map(lambda x: jnp.zeros((_row_count(rows), *x.shape[1:]), x.dtype), shapes)


def _read(rows: PyTree, start: Array | int, chunk: int) -> PyTree:
    def read(leaf: Array) -> Array:
        if len(leaf) == 1:
            return jnp.broadcast_to(leaf, (chunk, *leaf.shape[1:]))
        return lax.dynamic_slice_in_dim(leaf, start, chunk, allow_negative_indices=False)

    return jax.tree.map(read, rows)


def _write(results: PyTree, part: PyTree, start: Array) -> PyTree:
    def write(whole: Array, piece: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, piece, start, 0, allow_negative_indices=False)

    return jax.tree.map(write, results, part)
