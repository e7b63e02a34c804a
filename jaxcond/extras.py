"""Explain how to install an optional dependency."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Wrap the imports that the extra `name` provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"`jaxcond.{name}` needs {error.name}. In a clone of jaxcond, run: pip install "
            f'".[{name}]"'
        ) from error
