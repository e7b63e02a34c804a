"""Nested parameters such as `kernel__lengthscale`, for parts that cannot be changed in place."""

import inspect
from collections.abc import Iterator
from typing import Any

import equinox as eqx
from sklearn.base import BaseEstimator


class WithModules(BaseEstimator):
    """An estimator whose parameters may be Equinox modules, which a search can reach into."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        own = super().get_params(deep=False)
        return own | {key: x for name in own for key, x in _nested(name, own[name]) if deep}

    def set_params(self, **params: Any) -> Any:
        super().set_params(**{key: x for key, x in params.items() if "__" not in key})
        for key, value in params.items():
            name, *path = key.split("__")
            if path:
                super().set_params(**{name: _replaced(self._part(name), path, value, key)})
        return self

    def _part(self, name: str) -> Any:
        return self.get_params(deep=False).get(name)


def _children(node: Any) -> dict[str, Any]:
    """Return what a module was built from, or a tuple's modules by their numbers."""
    if isinstance(node, tuple):
        return {str(at): x for at, x in enumerate(node) if isinstance(x, eqx.Module)}
    names = inspect.signature(type(node)).parameters if isinstance(node, eqx.Module) else ()
    return {name: getattr(node, name) for name in names if hasattr(node, name)}


def _nested(prefix: str, node: Any) -> Iterator[tuple[str, Any]]:
    for name, child in _children(node).items():
        yield f"{prefix}__{name}", child
        yield from _nested(f"{prefix}__{name}", child)


def _replaced(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    children = _children(node)
    if path[0] not in children:
        raise ValueError(
            f"Invalid parameter {key!r}: a `{type(node).__name__}` has {list(children)}."
        )
    children[path[0]] = _replaced(children[path[0]], path[1:], value, key)
    if isinstance(node, tuple):
        return tuple(children.get(str(at), x) for at, x in enumerate(node))
    return type(node)(**children)
