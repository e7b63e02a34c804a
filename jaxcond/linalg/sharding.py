"""Run row-wise work on each device's own rows, so that sharded data is never gathered."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from jaxtyping import Array, Int, PyTree


class Shards(NamedTuple):
    """The mesh axes that rows are spread over. With no axes, there is a single shard."""

    mesh: AbstractMesh = AbstractMesh((), ())
    axes: tuple[str, ...] = ()

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def run(
        self, function: Callable[..., PyTree], args: PyTree, inputs: PyTree, outputs: PyTree
    ) -> PyTree:
        """Call `function` on each shard. `inputs` and `outputs` flag the pytrees of rows."""
        if not self.axes:
            return function(*args)

        def specs(flags: PyTree) -> PyTree:
            return jax.tree.map(lambda flag: PartitionSpec(*[self.axes] * flag), flags)

        def place(flag: bool, tree: PyTree) -> PyTree:
            return jax.reshard(tree, jax.NamedSharding(self.mesh, specs(flag)))

        if self.mesh.explicit_axes:
            args = jax.tree.map(place, inputs, args)
        return jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=specs(inputs),
            out_specs=specs(outputs),
            check_vma=False,
        )(*args)

    def fetch(self, table: PyTree, indices: Int[Array, "*shape"]) -> tuple[PyTree, Array]:
        """Inside `run`, return the rows of a sharded table that `indices` name, and their places.

        The shards pass round a ring, so no device ever holds more than one besides its own.
        """
        if not self.axes:
            return table, indices
        size, flat = len(jax.tree.leaves(table)[0]), indices.ravel()
        ring = [(source, (source + 1) % self.devices) for source in range(self.devices)]

        def step(state: PyTree, turn: Array) -> tuple[PyTree, None]:
            visitor, found = state
            here = flat // size == (lax.axis_index(self.axes) - turn) % self.devices
            found = jax.tree.map(
                lambda x, old: jnp.where(here, x[flat % size].T, old.T).T, visitor, found
            )
            return (lax.ppermute(visitor, self.axes, ring), found), None

        start = table, jax.tree.map(lambda x: x[flat % size], table)
        found = lax.scan(step, start, jnp.arange(self.devices))[0][1]
        return found, jnp.arange(flat.size, dtype=flat.dtype).reshape(indices.shape)


def find_shards(rows: PyTree) -> Shards:
    """Return how the leading axis of these arrays is spread, by their types or the active mesh."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(rows) if jnp.ndim(leaf)]
    meshes = [jax.sharding.get_abstract_mesh(), *(each.sharding.mesh for each in types)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or AxisType.Manual in mesh.axis_types:
        return Shards()
    axes = mesh.axis_names
    if mesh.explicit_axes:
        named = next((each.sharding.spec[0] for each in types if each.sharding.spec[0]), ())
        axes = (named,) if isinstance(named, str) else tuple(named)
    shards = Shards(mesh, axes)
    lengths = {each.shape[0] for each in types} - {1}
    return shards if lengths and all(n % shards.devices == 0 for n in lengths) else Shards()


def on_shards(
    function: Callable[..., PyTree], outline: Callable[..., PyTree], leaves: Sequence[Array]
) -> PyTree:
    """Call a function of arrays whose leading axis holds rows, or has length one if shared."""
    shards = find_shards(leaves)

    def has_rows(arrays: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.shape[:1] not in ((), (1,)), arrays)

    outputs = has_rows(jax.eval_shape(outline, *leaves)) if shards.axes else None
    return shards.run(function, tuple(leaves), has_rows(tuple(leaves)), outputs)


def map_shards(function: Callable[..., PyTree], shared: PyTree, rows: PyTree) -> PyTree:
    """Return `function(shared, rows)`, whose results have a row for each of `rows`."""
    return find_shards(rows).run(function, (shared, rows), (False, True), True)


def sum_shards(function: Callable[..., PyTree], shared: PyTree, rows: PyTree) -> PyTree:
    """Return `function(shards, shared, rows)`, whose results are sums over the rows."""
    shards = find_shards(rows)

    def summed(*args: PyTree) -> PyTree:
        results = function(shards, *args)
        return lax.psum(results, shards.axes) if shards.axes else results

    return shards.run(summed, (shared, rows), (False, True), False)
