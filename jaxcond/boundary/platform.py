"""The platform that a program is shaped for, where that is known while it is traced."""

import contextlib
from collections.abc import Iterable

import jax

# A platform's name, or None while the program may yet be lowered for any. It is part of
# `jax.jit`'s cache key.
platform = jax.make_user_context(None)


def shaped_for(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Return a context that traces for this platform, unless an enclosing one has chosen."""
    return platform(platform.value or name)


def platform_of(arrays: Iterable[object]) -> str:
    """Return the platform on which a call on these concrete arrays runs."""
    for array in arrays:
        if isinstance(array, jax.Array) and array.committed:
            return next(iter(array.devices())).platform
    device = jax.default_device.value or jax.default_backend()
    return device if isinstance(device, str) else device.platform
