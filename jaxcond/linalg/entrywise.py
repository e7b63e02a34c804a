"""Run a program for tiny matrices with a separate vector, over the batch, for each entry.

Slices, transpositions and stacks then happen while tracing, on NumPy arrays of those vectors. What
is left is arithmetic on vectors of one shape, which a GPU's compiler fuses into a few kernels that
keep each matrix in registers.
"""

import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array, PyTree

# An array of objects, each a vector over the batch or a NumPy number that all members share.
Grid = np.ndarray

_ELEMENTWISE = frozenset(
    "abs add and convert_element_type div eq ge gt integer_pow le log lt max min mul ne neg not or "
    "select_n sqrt square sub".split()
)
_COMMUTATIVE = frozenset({"add", "mul", "max", "min"})


def entrywise(function: Callable[..., PyTree], *batches: Array) -> PyTree:
    """Return `jax.vmap(function)(*batches)`."""
    members = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in batches]
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*members)
    rows = len(batches[0])
    results = _evaluate(program, [_split(x) for x in batches], rows)
    return jax.tree.unflatten(
        jax.tree.structure(shapes),
        [
            *map(
                lambda grid, shape: _stacked(grid, rows, shape.dtype),
                results,
                jax.tree.leaves(shapes),
            )
        ],
    )


def _evaluate(program: ClosedJaxpr, arguments: Sequence[Grid], rows: int) -> list[Grid]:
    jaxpr = program.jaxpr
    grids = dict(zip(jaxpr.invars, arguments, strict=True))
    grids |= {n: _shared(x, rows) for n, x in zip(jaxpr.constvars, program.consts, strict=True)}

    def read(name: Any) -> Grid:
        if isinstance(name, Literal):
            return _shared(np.asarray(name.val, name.aval.dtype), rows)
        return grids[name]

    for step in jaxpr.eqns:
        results = _apply(step, [read(name) for name in step.invars], rows)
        grids |= zip(step.outvars, results, strict=True)
    return [read(name) for name in jaxpr.outvars]


def _apply(step: JaxprEqn, operands: list[Grid], rows: int) -> list[Grid]:
    name, params = step.primitive.name, step.params
    if name == "jit":
        return _evaluate(params["jaxpr"], operands, rows)
    if name in _ELEMENTWISE:
        return [_each(step, operands, rows)]
    if name in _REARRANGEMENTS:
        return [_REARRANGEMENTS[name](operands, step.outvars[0].aval.shape, params)]
    if os.environ.get("LOUD"):
        print("fallback", name)
    arrays = (_stacked(x, rows, n.aval.dtype) for x, n in zip(operands, step.invars, strict=True))
    results = jax.vmap(functools.partial(step.primitive.bind, **params))(*arrays)
    return [_split(x) for x in jax.tree.leaves(results)]


def _each(step: JaxprEqn, operands: list[Grid], rows: int) -> Grid:
    """Apply an elementwise step. Symmetric matrices repeat entries, which are computed once."""
    name, known = step.primitive.name, {}

    def compute(entries: tuple[Any, ...]) -> Any:
        zero = [isinstance(x, np.generic) and x == 0 for x in entries]
        # Solving with an identity matrix is mostly arithmetic on zeros.
        if (name in ("mul", "div") and zero[0]) or (name in ("add", "sub") and zero[1]):
            return entries[0]
        if (name == "mul" and zero[1]) or (name == "add" and zero[0]):
            return entries[1]
        key = tuple(sorted(map(id, entries)) if name in _COMMUTATIVE else map(id, entries))
        if key not in known:
            known[key] = step.primitive.bind(*(_vector(x, rows) for x in entries), **step.params)
        return known[key]

    each = zip(*(x.flat for x in np.broadcast_arrays(*operands)), strict=True)
    return _grid(map(compute, each), step.outvars[0].aval.shape)


def _broadcast(operands: list[Grid], shape: tuple[int, ...], params: dict[str, Any]) -> Grid:
    new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(operands[0], new), shape)


def _slice(operands: list[Grid], shape: tuple[int, ...], params: dict[str, Any]) -> Grid:
    strides = params["strides"] or [1] * len(shape)
    return operands[0][
        (*map(slice, params["start_indices"], params["limit_indices"], strides), ...)
    ]


_REARRANGEMENTS: dict[str, Callable[..., Grid]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda grids, _, params: np.concatenate(grids, params["dimension"]),
    "reshape": lambda grids, shape, params: grids[0].reshape(shape),
    "slice": _slice,
    "squeeze": lambda grids, shape, _: grids[0].reshape(shape),
    "stack": lambda grids, _, params: np.stack(grids, params["axis"]),
    "transpose": lambda grids, _, params: grids[0].transpose(params["permutation"]),
}


def _grid(entries: Iterable[Any], shape: tuple[int, ...]) -> Grid:
    return np.fromiter(entries, object, math.prod(shape)).reshape(shape)


def _shared(array: Any, rows: int) -> Grid:
    if isinstance(array, jax.core.Tracer):
        return _split(jnp.broadcast_to(array, (rows, *array.shape)))
    return _grid(np.asarray(array).flat, np.shape(array))


def _vector(entry: Any, rows: int) -> Array:
    return lax.full((rows,), entry) if isinstance(entry, np.generic) else entry


def _split(batch: Array) -> Grid:
    flat = batch.reshape(len(batch), math.prod(batch.shape[1:]))
    if "I" in os.environ.get("TT", ""):
        flat = lax.optimization_barrier(flat.T)
        return _grid(
            (lax.index_in_dim(flat, at, 0, keepdims=False) for at in range(len(flat))),
            batch.shape[1:],
        )
    columns = (lax.index_in_dim(flat, at, 1, keepdims=False) for at in range(flat.shape[1]))
    return _grid(columns, batch.shape[1:])


def _stacked(grid: Grid, rows: int, dtype: np.dtype) -> Array:
    if not grid.size:
        return jnp.zeros((rows, *grid.shape), dtype)
    if "O" in os.environ.get("TT", "") and grid.size > 1:
        return lax.optimization_barrier(jnp.stack([_vector(x, rows) for x in grid.flat])).T.reshape(
            rows, *grid.shape
        )
    return jnp.stack([_vector(x, rows) for x in grid.flat], 1).reshape(rows, *grid.shape)
