"""The dtype that a call computes in, and the dtype that it returns."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxcond.boundary.module import Stored, is_float
from jaxcond.boundary.platform import platform_of, shaped_for

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)

_working = jax.make_user_context("float64")


def working_dtype(dtype: DTypeLike) -> contextlib.AbstractContextManager[None]:
    """Return a context in which Gaussian processes compute in `dtype`, and not in float64.

    "float32" trades accuracy for speed. A posterior keeps the dtype that it was built in.
    """
    if np.dtype(dtype) not in (SINGLE, DOUBLE):
        raise ValueError(f"The working dtype must be float32 or float64, not {np.dtype(dtype)}.")
    return _working(np.dtype(dtype).name)


def widest() -> np.dtype:
    """Return the widest dtype that the default device has."""
    return SINGLE if platform_of(()) == "tpu" else DOUBLE


def process_dtype() -> np.dtype:
    """Return the dtype that a new Gaussian process computes in."""
    return SINGLE if _working.value == "float32" else widest()


class Dtypes(NamedTuple):
    working: np.dtype
    result: np.dtype

    @staticmethod
    def of_algebra(leaves: Sequence[PyTree], eager: bool) -> "Dtypes":
        """Compute in the arrays' dtype. With x64 off, that is float64 if none is float32."""
        if jax.enable_x64.value:
            return Dtypes(_promoted(leaves), _promoted(leaves))
        dtype = DOUBLE if eager and not any(_has(SINGLE, x) for x in leaves) else SINGLE
        return Dtypes(dtype, dtype)

    @staticmethod
    def of_process(arguments: Sequence[PyTree], eager: bool) -> "Dtypes":
        """Compute in the working dtype, and return the dtype of the data."""
        stored = [x for x in arguments if isinstance(x, Stored)]
        working = stored[0].anchor.dtype if stored else process_dtype()
        # With x64 off, parameters that an optimiser left in float32 do not round the results.
        skipped = Stored if jax.enable_x64.value else eqx.Module
        data = jax.tree.leaves([x for x in arguments if not isinstance(x, skipped)])
        data += [np.empty(0, x.data_dtype) for x in stored]
        narrow = not eager or any(isinstance(x, jax.Array) and x.dtype == SINGLE for x in data)
        return Dtypes(working, SINGLE if narrow and not jax.enable_x64.value else _promoted(data))

    @property
    def x64(self) -> bool:
        return self.working == DOUBLE or jax.enable_x64.value

    def device(self) -> contextlib.AbstractContextManager[object]:
        """Return a context that sends float64 to the host's CPU, if the default device has none."""
        if self.working > widest():
            return jax.default_device(jax.local_devices(backend="cpu")[0])
        return contextlib.nullcontext()

    def delivered[T](self, results: T) -> T:
        """With x64 off, return float64 results as NumPy arrays, which JAX would truncate."""
        if jax.enable_x64.value or self.result == SINGLE or isinstance(results, Stored):
            return results
        return jax.tree.map(lambda x: np.asarray(x, DOUBLE)[()] if is_float(x) else x, results)


def on_host[T](dtypes: Dtypes, function: Callable[..., T], *args: PyTree) -> T:
    """Run an algorithm that is steered from Python, under the same rules as a core."""
    with (
        jax.enable_x64(dtypes.x64),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        shaped_for(platform_of(jax.tree.leaves(args))),
    ):
        results = cast(function(*cast(args, dtypes.working)), dtypes.result)
    return dtypes.delivered(results)


def cast[T](tree: T, dtype: DTypeLike) -> T:
    """Cast every floating-point leaf. One on the host stays there."""

    def convert(leaf: PyTree) -> PyTree:
        if isinstance(leaf, jax.Array):
            return jnp.asarray(leaf, jax.dtypes.canonicalize_dtype(dtype))
        return np.asarray(leaf, dtype)[()]

    return jax.tree.map(lambda leaf: convert(leaf) if is_float(leaf) else leaf, tree)


def _has(dtype: np.dtype, leaf: object) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype == dtype


def _promoted(leaves: Sequence[PyTree]) -> np.dtype:
    """Python numbers, and the weakly typed arrays that JAX makes of them, follow the others."""
    strong = [x for x in leaves if not getattr(x, "weak_type", False)]
    single = any(_has(SINGLE, x) for x in strong) and not any(_has(DOUBLE, x) for x in strong)
    return SINGLE if single else DOUBLE
