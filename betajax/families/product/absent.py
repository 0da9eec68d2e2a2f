"""Point masses in a `Product` that holds compositions, whose masses mean that parts are absent."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.data.batch import DataFlags
from betajax.families.dirichlet.absent_moments import AbsentMoments
from betajax.families.inflated import Inflated, WithMasses, base_part, inflate
from betajax.families.inflated.costs import InflatedCosts
from betajax.families.inflated.encoder import InflatedEncoder, InflatedFeatures
from betajax.families.inflated.moments import Margins, PiledMoments
from betajax.families.product.encoder import replace_parts
from betajax.families.product.parts import Part, in_compositions, join
from betajax.families.protocols import ExactStep, GradientStep
from betajax.runtime.tracing import AnyArray, PyTree, namespace


def _compositions(parts: tuple[Part, ...]) -> list[Part]:
    return [part for part in parts if part.is_composition]


def _put(whole: AnyArray, parts: tuple[Part, ...], own: Callable[[Part], AnyArray]) -> AnyArray:
    """Replace the columns, on axis 1, of the parts that are compositions."""
    return join(
        parts, [own(p) if p.is_composition else whole[:, np.array(p.columns)] for p in parts]
    )


class GroupMoments(PiledMoments):
    """Each composition answers for its own columns."""

    def _of(self, part: Part) -> AbsentMoments:
        masses = self.masses[:, part.own, :1]
        return AbsentMoments(part.family, self.params[part.name], masses, part.cells(self.cells))

    def pile_probabilities(self) -> AnyArray:
        """Return the probability that a value lies on each of the piles, (K, d, M)."""
        first = _put(
            self.masses[..., :1], self.family.parts, lambda p: self._of(p).pile_probabilities()
        )
        return namespace(first).concatenate([first, self.masses[..., 1:]], axis=-1)

    def means(self, means: Array) -> Array:
        """Return the means, (K, d)."""
        return _put(super().means(means), self.family.parts, lambda p: self._of(p).means(means))

    def covariances(self, means: Array, covariances: Array) -> Array:
        """Return the covariances, (K, d, d)."""
        whole = super().covariances(means, covariances)
        for part in _compositions(self.family.parts):
            own = self._of(part).covariances(means, covariances)
            whole = whole.at[:, part.own[:, None], part.own].set(own)
        return whole

    def margins(self) -> Margins:
        """Give all the columns as many Betas and masses as any needs. The added ones weigh 0."""
        parts, plain = self.family.parts, super().margins()
        own = {part.name: self._of(part).margins() for part in _compositions(parts)}

        def gather(pick: Callable[[Margins], Any], mode: str) -> Array:
            size = max(pick(margins).shape[2] for margins in [plain, *own.values()])

            def padded(margins: Margins) -> Array:
                room = [(0, 0)] * (array := pick(margins)).ndim
                room[2] = 0, size - array.shape[2]
                return jnp.pad(array, room, mode)

            return _put(padded(plain), parts, lambda part: padded(own[part.name]))

        return Margins(
            gather(lambda each: each.weights, "constant"),
            gather(lambda each: each.shapes, "edge"),
            gather(lambda each: jnp.asarray(each.values)[None], "edge")[0],
            gather(lambda each: each.masses, "constant"),
        )

    def sample(self, key: Array, labels: Array, total_count: Array | None) -> Array:
        """Draw one row from each of the components that `labels`, (B,), name."""
        key, own_key = jax.random.split(key)

        def draw(part: Part) -> Array:
            return self._of(part).sample(jax.random.fold_in(own_key, part.columns[0]), labels, None)

        return _put(super().sample(key, labels, total_count), self.family.parts, draw)


@dataclasses.dataclass(frozen=True, eq=False)
class GroupsEncoder(InflatedEncoder):
    """Leaves the zeros of each composition to its own encoder, which `reader` holds."""

    base: Any
    reader: InflatedEncoder

    def possible_piles(self, cells: Cells) -> AnyArray:
        """Keep only the piles at 0 in the compositions."""
        xp, parts = namespace(cells), self.base.parts
        inside = in_compositions(parts)
        first = _compositions(parts)[0]
        zeros = inflate(first.family).encoder.possible_piles(cells)
        zeros = xp.concatenate([zeros, 0 * cells.piles[..., 1:, :]], axis=-2)
        return xp.where(np.broadcast_to(inside[:, None, None], zeros.shape), zeros, cells.piles)

    def flags_with_piles(self, flags: DataFlags) -> DataFlags:
        """Expect zeros in the compositions."""
        flags = super().flags_with_piles(flags)
        own = {part.name: part.flags(flags) for part in self.base.parts}
        for part in _compositions(self.base.parts):
            own[part.name] = inflate(part.family).encoder.flags_with_piles(own[part.name])
        return replace_parts(dataclasses.replace(flags, edges=True), own)

    def features(self, x: Array, encoding: Encoding) -> tuple[InflatedFeatures, Array]:
        """Ask the reader."""
        return self.reader.features(x, encoding)

    def embed(self, features: InflatedFeatures, weights: Array, encoding: Encoding) -> Array:
        """Ask the reader."""
        return self.reader.embed(features, weights, encoding)


class GroupCosts(InflatedCosts):
    """The costs, for features in which the compositions have marked their zeros."""

    def curvature(self, features: InflatedFeatures, responsibilities: Array) -> PyTree:
        """Leave out the marks."""
        own = {p.name: features.base[p.name].base for p in _compositions(self.family.base.parts)}
        return super().curvature(features._replace(base=features.base | own), responsibilities)


class AbsentGroups(Inflated):
    """The form with point masses of a `Product` that holds compositions."""

    moments = GroupMoments
    cost_type = GroupCosts

    @property
    def _reader(self) -> Inflated:
        """The same model, with the compositions in their own forms with masses."""
        groups = {
            p.name: (inflate(p.family) if p.is_composition else p.family, p.columns)
            for p in self.base.parts
        }
        return Inflated(type(self.base)(**groups), dependent=False)

    @property
    def encoder(self) -> GroupsEncoder:
        """What reads the table."""
        return GroupsEncoder(self.base.encoder.name, self.base.encoder, False, self._reader.encoder)

    def pass_cost(self, flags: DataFlags) -> float:
        """Allow for the several readings of a row with zeros."""
        return self._reader.pass_cost(flags)

    def step_rule_for(self, flags: DataFlags) -> ExactStep:
        """Check the step, as a composition with absent parts does."""
        return GradientStep()

    def coefficients(self, natural: WithMasses, encoding: Encoding) -> WithMasses:
        """Give each composition its masses."""
        own = {
            part.name: WithMasses(natural.base[part.name], natural.masses[:, part.own])
            for part in _compositions(self.base.parts)
        }
        return self._reader.coefficients(natural._replace(base=natural.base | own), encoding)

    def log_densities(self, coefficients: WithMasses, features: InflatedFeatures) -> Array:
        """Return the log-densities less the offset, (K, B)."""
        return self._reader.log_densities(coefficients, features)

    def start(
        self,
        features: InflatedFeatures,
        responsibilities: Array,
        weights: Array,
        encoding: Encoding,
    ) -> WithMasses:
        """Move the compositions' masses to those of the table."""
        base, masses = self._reader.start(features, responsibilities, weights, encoding)
        masses = _put(masses, self.base.parts, lambda part: base[part.name].masses)
        return WithMasses({name: base_part(own) for name, own in base.items()}, masses)
