"""Give a value the derivatives of a formula that is too rough, or too slow, to compute it.

This is a primitive because reverse mode strips `custom_jvp` rules from the body of a `lax.scan`,
after which second derivatives would silently be zero.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

Rule = Callable[..., Array]


def attach(rule: Rule, value: Array, source: Array, *extras: Array) -> Array:
    """Return `value`, whose tangent is `rule(the tangent of source, value, *extras)`."""
    return _primitive.bind(jax.lax.stop_gradient(value), source, *extras, rule=rule)


def with_value(formula: Array, value: Array) -> Array:
    """Return `value`, with the derivatives of the `formula` that it is a cleaner version of."""
    return attach(_same_tangent, value, formula)


def _same_tangent(tangent: Array, value: Array) -> Array:
    return tangent


def _differentiate(primals: Sequence[Array], tangents: PyTree, rule: Rule) -> tuple[Array, Array]:
    value = _primitive.bind(*primals, rule=rule)
    return value, rule(ad.instantiate_zeros(tangents[1]), value, *primals[2:])


def _batch(axis: object, arrays: Sequence[Array], axes: Sequence[int | None], rule: Rule) -> PyTree:
    if all(at is None for at in axes):
        return _primitive.bind(*arrays, rule=rule), None
    spread = jax.vmap(lambda *members: members, tuple(axes))(*arrays)
    return _primitive.bind(*map(jnp.asarray, spread), rule=jax.vmap(rule)), 0


_primitive = Primitive("jaxcond_attach")
_primitive.def_impl(lambda value, *rest, rule: value)
_primitive.def_abstract_eval(lambda value, *rest, rule: value)
ad.primitive_jvps[_primitive] = _differentiate
batching.fancy_primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, lambda context, value, *rest, rule: [value])
