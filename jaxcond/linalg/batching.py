"""Make `jax.vmap` reach code that handles whole batches itself."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from jaxcond.boundary.platform import shaped_for
from jaxcond.linalg.sharding import on_shards


@dataclasses.dataclass(frozen=True)
class Broadcasting:
    """A function to which a mapped axis is one more leading batch axis.

    Its arguments and results all have the same number of batch axes. What is shared along an axis
    has length one there, so a result that depends only on shared arguments stays shared.

    This is a primitive, not a `custom_vmap`, for two reasons: reverse mode passes through it, and
    the function is traced once, for the final shapes and platform, and not for each transform.
    """

    function: Callable[..., PyTree]
    outline: Callable[..., PyTree]  # cheap to trace, with the same shapes of results
    differentiable: Callable[..., PyTree]  # the same values, written for JAX to differentiate
    static: tuple[Hashable, ...] = ()  # the first arguments of all three

    def __call__(self, *args: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(args)
        results = _primitive.bind(*leaves, call=self, tree=tree)
        shapes = jax.eval_shape(functools.partial(self.outline, *self.static), *args)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def flat(self, function: Callable[..., PyTree], tree: PyTreeDef) -> Callable[..., list[Array]]:
        return lambda *leaves: jax.tree.leaves(
            function(*self.static, *jax.tree.unflatten(tree, leaves))
        )


def _evaluate(platform: str, *leaves: Array, call: Broadcasting, tree: PyTreeDef) -> list[Array]:
    with shaped_for(platform):
        return on_shards(call.flat(call.function, tree), call.flat(call.outline, tree), leaves)


def _types(*types: ShapedArray, call: Broadcasting, tree: PyTreeDef) -> list[ShapedArray]:
    return jax.make_jaxpr(call.flat(call.outline, tree))(*types).out_avals


def _batch(
    axis: Any, leaves: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int | None]]:
    if all(at is None for at in axes):
        results = _primitive.bind(*leaves, **params)
        return results, [None] * len(results)
    moved = [
        x[None] if at is None else jnp.moveaxis(x, at, 0)
        for x, at in zip(leaves, axes, strict=True)
    ]
    results = _primitive.bind(*moved, **params)
    mapped = [0 if len(x) == axis.size else None for x in results]
    return [x if len(x) == axis.size else x[0] for x in results], mapped


def _differentiate(
    leaves: Sequence[Array], tangents: PyTree, call: Broadcasting, tree: PyTreeDef
) -> tuple[list[Array], list[Array]]:
    moving = [at for at, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def function(*moved: Array) -> list[Array]:
        merged = dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))
        outline = call.flat(call.outline, tree)
        return on_shards(call.flat(call.differentiable, tree), outline, list(merged.values()))

    return jax.jvp(function, [leaves[at] for at in moving], [tangents[at] for at in moving])


_primitive = Primitive("jaxcond_broadcasting")
_primitive.multiple_results = True
_primitive.def_impl(jax.jit(_primitive.bind, static_argnames=("call", "tree")))
_primitive.def_abstract_eval(_types)
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
mlir.register_lowering(_primitive, mlir.lower_fun(functools.partial(_evaluate, "cpu")), "cpu")
mlir.register_lowering(_primitive, mlir.lower_fun(functools.partial(_evaluate, "gpu")))


def with_batch_rank(array: Array, core_ndim: int, rank: int) -> Array:
    """Add or drop leading axes of length one, to leave `rank` batch axes."""
    extra = rank + core_ndim - array.ndim
    if extra >= 0:
        return lax.expand_dims(array, tuple(range(extra)))
    return lax.squeeze(array, tuple(range(-extra)))


def as_rows(array: Array, batch: tuple[int, ...]) -> Array:
    """Broadcast the leading axes to `batch`, and merge them into one."""
    core = array.shape[len(batch) :]
    return jnp.broadcast_to(array, batch + core).reshape(math.prod(batch), *core)


def with_core(members: Array, core: tuple[int, ...]) -> Array:
    """Repeat each batch member's number to fill the shape `core`."""
    expanded = lax.expand_dims(members, tuple(range(members.ndim, members.ndim + len(core))))
    return expanded * jnp.ones((1,) * members.ndim + core, members.dtype)
