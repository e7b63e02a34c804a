"""Pickles, Equinox files and exported programs, none of which name the package's modules."""

import contextlib
import copyreg
import os
import pathlib
import pickle
from typing import Any, BinaryIO

import equinox as eqx
import jax
import numpy as np

# Format 1 was Python's default, which names each class by its module. Those names still resolve.
FORMAT = 2
_KINDS: dict[str, type] = {}


def storable[Kind: type](kind: Kind) -> Kind:
    """Let a class of pytrees be exported, and pickle one of the library's by its bare name."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    if name.startswith("jaxcond."):
        name = f"jaxcond.{kind.__name__}"
        _KINDS[kind.__name__] = kind
        copyreg.pickle(kind, _reduce)
    with contextlib.suppress(ValueError):  # a notebook may define a user's class twice
        if issubclass(kind, tuple):
            jax.export.register_namedtuple_serialization(kind, serialized_name=name)
        else:
            jax.export.register_pytree_node_serialization(
                kind,
                serialized_name=name,
                serialize_auxdata=pickle.dumps,
                deserialize_auxdata=pickle.loads,
            )
    return kind


def restore(version: int, name: str, fields: dict[str, Any]) -> Any:
    """Rebuild a pickled object. Pickles call this."""
    if version > FORMAT:
        raise ValueError(f"This `{name}` was stored in format {version}. Upgrade jaxcond.")
    if name == "missing":
        return _MISSING
    if name == "float64":
        return _on_device(fields["values"])
    kind = _KINDS[name]
    if issubclass(kind, tuple):
        return kind(**fields)
    module: Any = object.__new__(kind)
    module.__setstate__(fields)
    return module


restore.__module__ = "jaxcond"


def load[T](path: str | os.PathLike[str] | BinaryIO, like: T) -> T:
    """Read what `equinox.tree_serialise_leaves` wrote, with this release or an earlier one.

    Unlike Equinox's reader, it keeps float64 with x64 off. `like` is an object built the same way.
    """
    if isinstance(path, str | os.PathLike):
        path = pathlib.Path(path)
        with path.with_suffix(path.suffix or ".eqx").open("rb") as file:
            loaded = load(file, like)
            if file.read(1):
                raise ValueError(
                    "The file holds more arrays than `like`. If `fit` gave a `Linear` an origin, "
                    "give the one in `like` one too, with an entry for each column."
                )
            return loaded

    def read(keys: Any, leaf: Any) -> Any:
        if not eqx.is_array_like(leaf):
            return leaf
        found, shape = np.load(path), np.shape(leaf)
        if found.squeeze().shape != tuple(length for length in shape if length != 1):
            raise ValueError(
                f"The file has shape {found.shape} where `like{jax.tree_util.keystr(keys)}` has "
                f"{shape}. Build `like` from the same model and as many rows."
            )
        if isinstance(leaf, jax.Array):
            return _on_device(found.reshape(shape))
        return found.reshape(shape)[()] if eqx.is_array(leaf) else type(leaf)(found.item())

    return jax.tree.map_with_path(read, like)


class _Wide:
    """Stands for a float64 JAX array, which JAX itself would round when unpickling it."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (FORMAT, "float64", {"values": jax.device_get(self.array)})


def _reduce(thing: Any) -> tuple[Any, ...]:
    def protect(leaf: Any) -> Any:
        return _Wide(leaf) if isinstance(leaf, jax.Array) and leaf.dtype == np.float64 else leaf

    fields = thing._asdict() if hasattr(thing, "_asdict") else vars(thing)
    return restore, (FORMAT, type(thing).__name__, jax.tree.map(protect, fields))


def _on_device(values: np.ndarray) -> jax.Array:
    with jax.enable_x64(True):
        return jax.device_put(values)


class _Empty(eqx.Module):
    pass


# Equinox keeps a sentinel in every module's static data, and would not recognise a copy of it.
_MISSING = jax.tree.structure(_Empty()).node_data()[1][0]  # type: ignore[attr-defined]
copyreg.pickle(type(_MISSING), lambda _: (restore, (FORMAT, "missing", {})))
