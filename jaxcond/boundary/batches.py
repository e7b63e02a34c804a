"""Pad the batch axes of an eager call, so that tables of ever new lengths share compiled code."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxcond.boundary.module import Module
from jaxcond.boundary.padding import LINEAR_RUNGS, is_spread, on_ladder, rearranged
from jaxcond.boundary.status import is_eager

Shape = tuple[int, ...]
# The sizes to each doubling, for a call on up to so many numbers. Small calls can afford waste.
RUNGS = {2**15: 1, 2**19: 4, math.inf: LINEAR_RUNGS}


class Resizing(NamedTuple):
    """A change of batch shape, which repeats the last member or cuts members off."""

    old: Shape
    new: Shape

    @staticmethod
    def padding(arguments: Sequence[PyTree], core_ndims: Sequence[int | None]) -> "Resizing | None":
        """Return the padding for arguments that have so many axes after their batch axes."""
        shapes = [_batch_shape(*each) for each in zip(arguments, core_ndims, strict=True)]
        if not any(shapes):
            return None
        try:
            old = np.broadcast_shapes(*shapes)
        except ValueError:  # the core says which argument is at fault
            return None
        arrays = [x for x in jax.tree.leaves(arguments) if eqx.is_array(x)]
        size = next(x.shape[-1] for x in arrays if x.ndim and eqx.is_inexact_array(x))
        work = max(math.prod(old) * size, *(x.size for x in arrays))
        rungs = next(rungs for limit, rungs in RUNGS.items() if work <= limit)
        new = tuple(on_ladder(length, rungs) for length in old)
        if new == old or not is_eager(arrays) or any(map(is_spread, arrays)):
            return None
        return Resizing(old, new)

    def applied(self, value: PyTree, core_ndim: int | None) -> PyTree:
        if isinstance(value, Module):
            return value.with_members(self._resized)
        if core_ndim is None:
            return value
        return jax.tree.map(functools.partial(self._resized, core_ndim=core_ndim), value)

    def _resized(self, array: Array, core_ndim: int) -> Array:
        last = np.ndim(array) - core_ndim - 1
        axes = zip(range(last, -1, -1), reversed(self.old), reversed(self.new), strict=False)
        changes = [(axis, new) for axis, old, new in axes if array.shape[axis] == old != new]

        def resize(xp: Any, x: Array) -> Array:
            for axis, length in changes:
                if length < x.shape[axis]:
                    x = x[(slice(None),) * axis + (slice(length),)]
                else:
                    x = xp.take(x, xp.arange(length), axis, mode="clip")
            return x

        return rearranged(resize, array) if changes else array


def _batch_shape(value: PyTree, core_ndim: int | None) -> Shape:
    if isinstance(value, Module):
        return value.batch_shape
    first = value[0] if isinstance(value, tuple) and value else value
    shape = () if core_ndim is None else getattr(first, "shape", ())
    return shape[: max(0, len(shape) - (core_ndim or 0))]
