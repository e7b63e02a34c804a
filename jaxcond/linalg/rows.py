"""Loops over the rows of a batch, a chunk at a time, so that the work stays in the cache."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Bool

from jaxcond.branching import select_members
from jaxcond.linalg.sharding import map_shards
from jaxcond.linalg.tuning import tuning


def row_count(rows: Any) -> int:
    """Return the length of the leading axis. Leaves of length one are shared by every row."""
    return jnp.broadcast_shapes(*(leaf.shape[:1] for leaf in jax.tree.leaves(rows)))[0]


def balanced(count: int, limit: int) -> int:
    """Return the chunk of at most `limit` rows that covers `count` rows with the least overlap."""
    return max(1, math.ceil(count / max(1, math.ceil(count / limit))))


def map_rows(function: Callable[..., Any], rows: tuple[Any, ...], chunk: int) -> Any:
    """Apply `function` to chunks of rows, without copying the input.

    The last chunk overlaps its neighbour. Use `scan_rows` for a loop that is differentiated.
    """
    count = row_count(rows)
    if count <= chunk:
        return function(*rows)
    function = jax.jit(function)  # traced once, for its shapes and for the loop

    def step(index: Array, results: Any) -> Any:
        start = jnp.minimum(index * chunk, count - chunk)
        return _write(results, function(*_read(rows, start, chunk)), start)

    shapes = jax.eval_shape(lambda: function(*_read(rows, 0, chunk)))
    empty = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), shapes)
    return lax.fori_loop(0, -(-count // chunk), step, empty)


def scan_rows(
    function: Callable[..., Any], rows: tuple[Any, ...], chunk: int, recompute: bool = True
) -> Any:
    """Apply `function` to chunks of rows, differentiably.

    With `recompute`, reverse mode stores no intermediate value beyond the current chunk.
    """
    count = row_count(rows)
    if count <= chunk:
        return function(*rows)
    body = jax.checkpoint(function, prevent_cse=False) if recompute else function
    results = lax.map(lambda part: body(*part), in_chunks(rows, chunk))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], results)


def sum_rows(function: Callable[..., Any], rows: tuple[Any, ...], chunk: int) -> Any:
    """Add up `function(real, *chunk)` over the chunks, where `real` is false for padding.

    Reverse mode stores no intermediate value beyond the current chunk.
    """
    count = row_count(rows)
    if count <= chunk:
        return function(jnp.ones(count, bool), *rows)
    chunks = -(-count // chunk)
    real = (jnp.arange(chunks * chunk) < count).reshape(chunks, chunk)
    parts = (real, *in_chunks(rows, chunk))
    body = jax.checkpoint(function, prevent_cse=False)
    shapes = jax.eval_shape(body, *jax.tree.map(lambda x: x[0], parts))

    def step(total: Any, part: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, body(*part)), None

    return lax.scan(step, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes), parts)[0]


def in_chunks(rows: Any, chunk: int) -> Any:
    """Reshape every leaf to (chunks, chunk, ...), repeating the last row to fill the last chunk."""
    count = row_count(rows)
    chunks = -(-count // chunk)

    def fold(leaf: Array) -> Array:
        leaf = jnp.broadcast_to(leaf, (count, *leaf.shape[1:]))
        padding = [(0, chunks * chunk - count)] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding, "edge").reshape(chunks, chunk, *leaf.shape[1:])

    return jax.tree.map(fold, rows)


def redo_rows(
    function: Callable[..., Any],
    rows: tuple[Any, ...],
    results: Any,
    redo: Bool[Array, " rows"],
    chunk: int,
) -> Any:
    """Overwrite the flagged rows of `results` in place. With no flag set, this costs nothing."""
    count = len(redo)
    chunk = min(chunk, count)

    def step(index: Array, results: Any) -> Any:
        start = jnp.minimum(index * chunk, count - chunk)
        flags, old = _read((redo, results), start, chunk)

        def recompute() -> Any:
            return select_members(flags, function(*_read(rows, start, chunk)), old)

        return _write(results, lax.cond(flags.any(), recompute, lambda: old), start)

    if count == 0:
        return results
    return lax.fori_loop(0, jnp.where(redo.any(), -(-count // chunk), 0), step, results)


def chunked_under_vmap(function: Callable[..., Any], chunk: int) -> Callable[..., Any]:
    """Make `jax.vmap` take `chunk` members at a time.

    A `while_loop` then runs as long as the slowest member of its chunk, not of the whole batch.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: Any, *args: Any) -> Any:
        def on_shard(shared: Any, rows: Any) -> Any:
            member = jax.vmap(lambda *row: function(*eqx.combine(row, shared)))
            return map_rows(member, rows, chunk)

        rows, shared = eqx.partition(args, tuple(batched))
        results = map_shards(on_shard, shared, rows)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hint that `function`, which holds elementwise work and loops only, is one CPU kernel.

    Its small steps then cost no dispatch, and XLA fuses nothing across its boundary: a
    transposition fused into the arithmetic would stop that from vectorising.

    `function` must not close over arrays: XLA in JAX 0.9 aborts the process if it folds a constant
    operand into the kernel, so every operand has to pass a barrier.
    """
    if not tuning().loops_are_cheap:
        return function
    hint = functools.partial(set_xla_metadata, inlineable="false", xla_cpu_small_call="true")
    return lambda *args: jax.tree.map(hint, jax.jit(function)(*lax.optimization_barrier(args)))


def _read(rows: Any, start: Array | int, chunk: int) -> Any:
    def read(leaf: Array) -> Array:
        if len(leaf) == 1:
            return jnp.broadcast_to(leaf, (chunk, *leaf.shape[1:]))
        return lax.dynamic_slice_in_dim(leaf, start, chunk, allow_negative_indices=False)

    return jax.tree.map(read, rows)


def _write(results: Any, part: Any, start: Array) -> Any:
    def write(whole: Array, piece: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, piece, start, 0, allow_negative_indices=False)

    return jax.tree.map(write, results, part)
