"""Mixing weights that follow covariates, by a multinomial logit, for any family.

The mixture's own `weights` then only say which components are in use. EM keeps them at the
components' shares of the training rows.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.data.batch import Covaried
from betajax.families.core.wrapper import Wrapper
from betajax.families.protocols import Charges, Costs, Encoder, GradientStep, Prior
from betajax.families.regression import Regressed, scoring, stating_cost
from betajax.families.regression.encoder import CovariedEncoder, least_squares
from betajax.runtime.arrays import dot
from betajax.runtime.tracing import PyTree


class WithGate(NamedTuple):
    """Something of the base family, such as parameters or statistics, and that of the weights."""

    base: PyTree
    gate: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Gated(Wrapper):
    """`params` holds those of `base`, and the coefficients of each log weight, (K, r)."""

    step_rule = GradientStep()

    @property
    def encoder(self) -> Encoder:
        """The base family's encoder, for rows with covariates."""
        own = self.base.encoder
        return own if isinstance(self.base, Regressed) else CovariedEncoder(own.name, own)

    def for_base(self, features: Covaried) -> PyTree:
        """Return the features that the base family takes."""
        return features if isinstance(self.base, Regressed) else features.response

    def to_coordinates(self, params: WithGate) -> WithGate:
        """Add the coefficients as they are."""
        return params._replace(base=self.base.to_coordinates(params.base))

    def from_coordinates(self, coordinates: WithGate) -> WithGate:
        """Invert `to_coordinates`."""
        return coordinates._replace(base=self.base.from_coordinates(coordinates.base))

    def free_coordinates(self, params: WithGate, cells: Cells, sums: PyTree = None) -> WithGate:
        """Hold the first component's coefficients, since only their differences matter."""
        base = self.base.free_coordinates(params.base, cells, sums and sums.base)
        later = np.arange(len(params.gate))[:, None] > 0
        return WithGate(base, jnp.broadcast_to(later, params.gate.shape))

    # The E-step

    def natural(self, params: WithGate, cells: Cells) -> WithGate:
        """Add the coefficients, and zeros in whose place the statistics hold their information."""
        gate = params.gate
        blank = jnp.zeros((*gate.shape, gate.shape[1]), gate.dtype)
        return WithGate(self.base.natural(params.base, cells), (gate, blank))

    def coefficients(self, natural: WithGate, encoding: Encoding) -> WithGate:
        """Ask the base family."""
        return natural._replace(base=self.base.coefficients(natural.base, encoding))

    def log_densities(self, coefficients: WithGate, features: Covaried) -> Array:
        """Return those of the base family."""
        return self.base.log_densities(coefficients.base, self.for_base(features))

    def has_gate(self) -> bool:
        """Confirm it."""
        return True

    def mixing_logits(self, coefficients: WithGate, features: Covaried) -> Array:
        """Return the linear predictors."""
        return dot(coefficients.gate[0], features.covariates.mixing)

    def pull_back(
        self, coefficients: PyTree, features: Covaried, responsibilities: Array
    ) -> PyTree:
        """Return the base family's gradient."""
        own = self.base.pull_back(coefficients.base, self.for_base(features), responsibilities)
        return WithGate(own, None)

    def pull_back_mixing(
        self, gradient: WithGate, features: Covaried, responsibilities: Array, expected: Array
    ) -> WithGate:
        """Add the gradient in the coefficients, and each component's part of the information."""
        design = features.covariates.mixing
        # With two components, a step by these halves is Newton's.
        variances = 2 * expected * (1 - expected / (expected.sum(axis=0, keepdims=True) + 1e-30))
        slopes = dot(responsibilities - expected, design.T)
        return gradient._replace(gate=(slopes, scoring.gram(variances, design, design)))

    # The M-step

    def maximise(self, params: WithGate, sums: WithGate, cells: Cells, prior: Prior) -> WithGate:
        """Take the base family's step, and one of Fisher scoring for the weights."""
        (change,) = scoring.scoring_step(sums.gate[1], sums.gate[0])
        return WithGate(
            self.base.maximise(params.base, sums.base, cells, prior), params.gate + change
        )

    def over_relax(
        self, params: WithGate, updated: WithGate, sums: WithGate, counts: Array
    ) -> WithGate:
        """Ask the base family."""
        return updated._replace(
            base=self.base.over_relax(params.base, updated.base, sums.base, counts)
        )

    def start(
        self, features: Covaried, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> WithGate:
        """Give every row the same weights."""
        base = self.base.start(self.for_base(features), responsibilities, weights, encoding)
        design = features.covariates.mixing
        ones = least_squares(design, weights[None], jnp.ones_like(design[:1]))[0].T
        shares = (responsibilities.sum(axis=1, keepdims=True) + 0.1) / weights.sum()
        return WithGate(base, jnp.log(shares) * ones)

    def log_prior(self, params: WithGate, cells: Cells, prior: Prior) -> Array | float:
        """Return that of the base family."""
        return self.base.log_prior(params.base, cells, prior)

    # Reports

    def costs(self, params: WithGate, encoding: Encoding) -> Costs:
        """Charge for the slopes too."""
        return GatedCosts(self, params, encoding, self.base.costs(params.base, encoding))


@dataclasses.dataclass
class GatedCosts(Costs):
    """The `base` family's costs, and those of the slopes. The criteria add the intercepts."""

    base: Costs

    def curvature(self, features: Covaried, responsibilities: Array) -> PyTree:
        """Return what the base family needs."""
        return self.base.curvature(self.family.for_base(features), responsibilities)

    def charges(self, counts: Array, curvature: PyTree, prior: Prior) -> Charges:
        """Charge all the components but the first, with an information of a half per row."""
        base = self.base.charges(counts, curvature, prior)
        n_slopes = ((self.params.gate.shape[1] - 1) * (np.arange(len(counts)) > 0)).astype(
            counts.dtype
        )
        message, laplace = (n_slopes * stating_cost(counts / 2, each) for each in (12, 2 * math.pi))
        return Charges(base[0] + n_slopes, base[1] + message, base[2] + laplace)
