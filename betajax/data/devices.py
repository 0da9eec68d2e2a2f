"""Rows that are spread over several devices."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from betajax.runtime.tracing import PyTree, is_spread, is_traced


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh and its axes over which rows are split. By default they lie on one device."""

    mesh: Any = None
    axes: tuple[str, ...] = ()

    @classmethod
    def of(cls, x: Any) -> Placement:
        """Return where the rows of `x` lie."""
        if not isinstance(x, jax.Array):
            return cls()
        if is_traced(x):
            # A trace knows the mesh, but not how an automatic axis splits an array.
            mesh = jax.typeof(x).sharding.mesh
            splits = mesh.size > 1 and mesh.are_all_axes_auto and len(x) % mesh.size == 0
            return cls(mesh, mesh.axis_names) if splits else cls()
        if not is_spread(x) or not isinstance(x.sharding, NamedSharding) or not x.sharding.spec[0]:
            return cls()
        mesh, axes = x.sharding.mesh, x.sharding.spec[0]
        automatic = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        return cls(automatic, axes if isinstance(axes, tuple) else (axes,))

    @classmethod
    def over(cls, devices: Any) -> Placement:
        """Return the placement that splits rows evenly over `devices`."""
        return cls(Mesh(np.array(devices), ("rows",)), ("rows",)) if len(devices) > 1 else cls()

    def put[T](self, rows: T) -> T:
        """Place arrays whose first axis is the rows."""
        if is_traced(rows):
            return rows
        if self.mesh is None:
            return _to_device(rows)
        return jax.device_put(rows, NamedSharding(self.mesh, PartitionSpec(self.axes)))

    def local[T](self, tree: T) -> T:
        """Copy something small that every device has to one device of this process."""
        return tree if self.mesh is None or is_traced(tree) else jax.tree.map(_local_copy, tree)

    def map[T](self, function: Callable[[PyTree, PyTree], T], shared: PyTree, rows: PyTree) -> T:
        """Apply `function` to each device's `rows`, and join the results along their first axis."""
        return self._on_shards(function, shared, rows, PartitionSpec(self.axes))

    def sum[T](self, function: Callable[[PyTree, PyTree], T], shared: PyTree, rows: PyTree) -> T:
        """Apply `function` to each device's `rows`, and add up the results."""

        def summed(shared: PyTree, rows: PyTree) -> T:
            return jax.lax.psum(function(shared, rows), self.axes)

        return self._on_shards(summed, shared, rows, PartitionSpec())

    def _on_shards[T](
        self, function: Callable[[PyTree, PyTree], T], shared: PyTree, rows: PyTree, out: Any
    ) -> T:
        if self.mesh is None:
            return function(shared, rows)
        specs = (PartitionSpec(), PartitionSpec(self.axes))
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False
        )
        return mapped(shared, rows)


def _to_device[T](rows: T) -> T:
    # Small arrays travel more quickly as the arguments of a program.
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if leaf.size > 2**14 else leaf, rows)


def _local_copy(leaf: Array) -> Array:
    if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.device_put(np.asarray(leaf))
    bits = _local_copy(jax.random.key_data(leaf))
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
