"""Run a program for tiny matrices with a separate vector, over the batch, for each entry.

Slices, transpositions and stacks then happen while tracing, on NumPy arrays of those vectors. What
is left is arithmetic on vectors of one shape, which a GPU's compiler fuses into a few kernels that
keep each matrix in registers.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from jaxtyping import Array, PyTree

# An array of objects, each a vector over the batch or a NumPy number that all members share.
Grid = np.ndarray

_COMMUTATIVE = {"add", "and", "eq", "max", "min", "mul", "ne", "or"}
_ELEMENTWISE = _COMMUTATIVE | {"abs", "div", "integer_pow", "log", "neg", "sqrt", "square", "sub"}
_ELEMENTWISE |= {"convert_element_type", "ge", "gt", "le", "lt", "not", "select_n"}


def entrywise(function: Callable[..., PyTree], *batches: Array) -> PyTree:
    """Return `jax.vmap(function)(*batches)`."""
    members, rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in batches], len(batches[0])
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*members)
    grids = iter(_evaluate(program, [_split(x) for x in batches], rows))
    return jax.tree.map(lambda shape: _stacked(next(grids), rows, shape.dtype), shapes)


def _evaluate(program: Any, arguments: Sequence[Grid], rows: int) -> list[Grid]:
    jaxpr, constants = program.jaxpr, [_shared(x, rows) for x in program.consts]
    grids = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(name: Any) -> Grid:
        dtype = name.aval.dtype
        return _shared(np.asarray(name.val, dtype), rows) if type(name) is Literal else grids[name]

    for step in jaxpr.eqns:
        results = _apply(step, [read(name) for name in step.invars], rows)
        grids |= zip(step.outvars, results, strict=True)
    return [read(name) for name in jaxpr.outvars]


def _apply(step: Any, operands: list[Grid], rows: int) -> list[Grid]:
    params, shape = step.params, step.outvars[0].aval.shape
    match step.primitive.name:
        case "jit":
            return _evaluate(params["jaxpr"], operands, rows)
        case name if name in _ELEMENTWISE:
            return [_grid(_each(step, operands, rows), shape)]
        case "broadcast_in_dim":
            new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            return [np.broadcast_to(np.expand_dims(operands[0], new), shape)]
        case "concatenate":
            return [np.concatenate(operands, params["dimension"])]
        case "stack":
            return [np.stack(operands, params["axis"])]
        case "squeeze":
            return [operands[0].reshape(shape)]
        case "reshape" if params["dimensions"] is None:
            return [operands[0].reshape(shape)]
        case "transpose":
            return [operands[0].transpose(params["permutation"])]
        case "slice":
            strides = params["strides"] or [1] * len(shape)
            spans = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
            index: Any = (*(slice(*span) for span in spans), ...)
            return [operands[0][index]]
    # Any other step runs on whole arrays, which is right but ends a kernel.
    arrays = (_stacked(x, rows, n.aval.dtype) for x, n in zip(operands, step.invars, strict=True))
    results = jax.vmap(functools.partial(step.primitive.bind, **params))(*arrays)
    return [_split(x) for x in jax.tree.leaves(results)]


def _each(step: Any, operands: list[Grid], rows: int) -> Iterable[Any]:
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

    return map(compute, zip(*(x.flat for x in np.broadcast_arrays(*operands)), strict=True))


def _grid(entries: Iterable[Any], shape: tuple[int, ...]) -> Grid:
    return np.fromiter(entries, object, math.prod(shape)).reshape(shape)


def _shared(array: Any, rows: int) -> Grid:
    if isinstance(array, jax.core.Tracer):
        return _split(jnp.broadcast_to(array, (rows, *array.shape)))
    return _grid(np.asarray(array).flat, np.shape(array))


def _vector(entry: Any, rows: int) -> Array:
    return entry if isinstance(entry, jax.Array) else lax.full((rows,), entry)


def _split(batch: Array) -> Grid:
    flat = batch.reshape(len(batch), math.prod(batch.shape[1:]))
    columns = (lax.index_in_dim(flat, at, 1, keepdims=False) for at in range(flat.shape[1]))
    return _grid(columns, batch.shape[1:])


def _stacked(grid: Grid, rows: int, dtype: np.dtype) -> Array:
    if not grid.size:
        return jnp.zeros((rows, *grid.shape), dtype)
    return jnp.stack([_vector(x, rows) for x in grid.flat], 1).reshape(rows, *grid.shape)
