"""The base of the library's own pytrees."""

import equinox as eqx


class Module(eqx.Module):
    """An Equinox module with plain methods.

    Equinox builds a pytree for every method call, which takes longer than a small eager call does.
    """

    __getattribute__ = object.__getattribute__
