"""A call that keeps the settings it was traced with, under every later transform.

`jax.enable_x64` lasts only while a function is traced: `grad` and `vmap` replay it later, and would
truncate. So a core is held in one primitive, each of whose rules enters the settings again. That
also hides `shard_map`'s types of variation from the core's loops, and lets a core be transposed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe
from jaxtyping import Array, PyTree

Numbered = dict[int, Any]  # some of a program's arguments or results, by position


class Seal(NamedTuple):
    x64: bool
    lasting: bool = False  # whether derivatives need the seal too
    linear: bool = False  # whether the program is the linear part of a derivative

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with (
            jax.enable_x64(self.x64),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield


def sealed[T](seal: Seal, function: Callable[..., T], *args: PyTree) -> T:
    """Return `function(*args)`, computed under the seal's settings."""
    leaves = jax.tree.leaves(args)
    with seal.entered():
        trace = jax.make_jaxpr(function, return_shape=True)  # type: ignore[call-overload]
        traced, shapes = trace(*jax.tree.map(_unvarying, args))
        # What the function closes over may be traced, so it becomes an argument.
        operands = [*traced.consts, *leaves]
        run = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
        types = jax.tree.map(_unvarying, (list(traced.consts), *leaves))
        jaxpr = jax.make_jaxpr(run)(*types).jaxpr
        if axes := frozenset().union(*(_varying_axes(jax.typeof(x)) for x in operands)):
            seal = seal._replace(lasting=True)
            operands = [_varying_along(axes, x) for x in operands]
        results = _primitive.bind(*operands, jaxpr=jaxpr, seal=seal)
    # An argument that is only passed on stays visibly the same, so that `scan` stores it once.
    passed = dict(zip(jaxpr.invars, operands, strict=True))
    pairs = zip(jaxpr.outvars, results, strict=True)
    results = [x if isinstance(name, Literal) else passed.get(name, x) for name, x in pairs]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _varying_axes(kind: Any) -> frozenset[str]:
    return kind.manual_axis_type.varying


def _varying_along(axes: frozenset[str], array: Array) -> Array:
    missing = axes - _varying_axes(jax.typeof(array))
    return jax.lax.pcast(array, tuple(sorted(missing)), to="varying")


def _unvarying(array: Any) -> jax.ShapeDtypeStruct:
    kind = array.aval if ad.is_undefined_primal(array) else jax.typeof(array)
    sharding = None if kind.sharding.mesh.empty else kind.sharding
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _evaluate(*args: Array, jaxpr: Jaxpr, seal: Seal) -> list[Array]:
    with seal.entered():
        return jax.core.eval_jaxpr(jaxpr, [], *args)


def _types(*args: Any, jaxpr: Jaxpr, seal: Seal) -> tuple[list[Any], Any]:
    """Inside `shard_map`, every result varies as the arguments do."""
    kinds: list[Any] = [name.aval for name in jaxpr.outvars]

    def varying(kind: Any) -> Any:
        sharding = kind.sharding.update(mesh=args[0].sharding.mesh)
        return args[0].update(kind.shape, kind.dtype, kind.weak_type, sharding=sharding)

    if args and _varying_axes(args[0]):
        with seal.entered():
            kinds = list(map(varying, kinds))
    return kinds, jaxpr.effects


def _lower(context: Any, *args: Any, jaxpr: Jaxpr, seal: Seal) -> Any:
    inputs, outputs = ([name.aval for name in names] for names in (jaxpr.invars, jaxpr.outvars))
    if context.dim_var_values and seal.x64 != jax.enable_x64.value:
        context = _with_hidden_integers(context, 64 if seal.x64 else 32)
    with seal.entered():
        rule = mlir.lower_fun(functools.partial(_evaluate, jaxpr=jaxpr, seal=seal))
        return rule(context.replace(avals_in=inputs, avals_out=outputs), *args)


def _with_hidden_integers(context: Any, bits: int) -> Any:
    """A module for several platforms passes their index to every function, as a default integer.

    The functions that were lowered for one width of it cannot be called with the other.
    """
    integer = ir.RankedTensorType.get([], ir.IntegerType.get_signless(bits))
    return context.replace(
        dim_var_values=[stablehlo.convert(integer, x) for x in context.dim_var_values],
        module_context=context.module_context.replace(
            lowering_cache={}, cached_primitive_lowerings={}
        ),
    )


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]
    jaxpr, needed = pe.dce_jaxpr(equation.params["jaxpr"], used)
    pruned = equation.replace(
        invars=[name for name, kept in zip(equation.invars, needed, strict=True) if kept],
        outvars=[name for name, kept in zip(equation.outvars, used, strict=True) if kept],
        params=equation.params | {"jaxpr": jaxpr},
        effects=jaxpr.effects,
    )
    return needed, pruned if any(used) or jaxpr.effects else None


def _of_some(jaxpr: Jaxpr, held: Numbered, moving: Numbered) -> tuple[Numbered, Numbered]:
    """Run the program under a transform of `moving`. Return what that reaches, and the rest."""
    results = dict(enumerate(jax.core.eval_jaxpr(jaxpr, [], *_in_order(held | moving))))
    tracer = type(next(iter(moving.values())))
    reached = {at: x for at, x in results.items() if type(x) is tracer}
    return reached, {at: x for at, x in results.items() if at not in reached}


def _in_order(values: Numbered) -> list[Any]:
    return [values[at] for at in sorted(values)]


def _split(values: Sequence[Any], chosen: Sequence[bool]) -> tuple[Numbered, Numbered]:
    """Return the values that are not chosen, and those that are."""
    rest, picked = ({at: x for at, x in enumerate(values) if chosen[at] == flag} for flag in (0, 1))
    return rest, picked


def _batch(
    axis: Any, args: Sequence[Array], axes: Sequence[int | None], jaxpr: Jaxpr, seal: Seal
) -> tuple[list[Array], list[int | None]]:
    flags = [at is not None for at in axes]
    if not any(flags):
        return _primitive.bind(*args, jaxpr=jaxpr, seal=seal), [None] * len(jaxpr.outvars)
    member = functools.partial(_of_some, jaxpr)
    batch = jax.vmap(member, (None, _split(axes, flags)[1]), (0, None))
    mapped, shared = sealed(seal, batch, *_split(args, flags))
    results = _in_order(mapped | shared)
    return results, [0 if at in mapped else None for at in range(len(results))]


def _differentiate(
    args: Sequence[Array], tangents: Sequence[Any], jaxpr: Jaxpr, seal: Seal
) -> tuple[list[Array], list[Any]]:
    flags = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    (held, moving), (_, steps) = _split(args, flags), _split(tangents, flags)

    def linearize(held: Numbered, moving: Numbered) -> Any:
        return jax.linearize(functools.partial(_of_some, jaxpr, held), moving, has_aux=True)

    if seal.lasting:  # `linear` is a pytree, whose float64 leaves cross the caller's program intact
        reached, linear, rest = sealed(seal._replace(linear=False), linearize, held, moving)
        changes = sealed(seal._replace(linear=True), lambda f, x: f(x), linear, steps)
    else:
        with seal.entered():
            function = functools.partial(_of_some, jaxpr, held)
            reached, changes, rest = jax.jvp(function, (moving,), (steps,), has_aux=True)
    changes |= {at: ad.Zero(jax.typeof(x).to_tangent_aval()) for at, x in rest.items()}
    return _in_order(reached | rest), _in_order(changes)


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Jaxpr, seal: Seal) -> list[Any]:
    held, unknown = _split(args, [ad.is_undefined_primal(x) for x in args])
    _, given = _split(cotangents, [not isinstance(x, ad.Zero) for x in cotangents])

    def pull_back(held: Numbered, given: Numbered) -> Numbered:
        def function(moving: Numbered) -> Numbered:
            results = jax.core.eval_jaxpr(jaxpr, [], *_in_order(held | moving))
            return {at: results[at] for at in given}

        zeros = {at: jnp.zeros_like(_unvarying(x)) for at, x in unknown.items()}
        # A core's checks are not linear, even where its result is, so that goes by its derivative.
        pull = jax.linear_transpose(function, zeros) if seal.linear else jax.vjp(function, zeros)[1]
        return pull(given)[0]

    pulled = sealed(seal, pull_back, held, given) if given else {}
    return [pulled.get(at) for at in range(len(args))]


_primitive = Primitive("jaxcond_sealed")
_primitive.multiple_results = True
# JAX expands some operations late. For the program in here, lowering does that.
_primitive.is_high = lambda *types, **params: False  # type: ignore[method-assign]
_primitive.def_impl(_evaluate)
_primitive.def_effectful_abstract_eval(_types)
mlir.register_lowering(_primitive, _lower)
pe.dce_rules[_primitive] = _prune
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
