"""A user's own family, its optimizer and its settings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special

import betajax as bj
from tests.helpers import KEY
from tests.kumaraswamy import Kumaraswamy

TRUTH = np.array([[2.0, 20.0], [9.0, 3.0]])
A, B = TRUTH[np.arange(1000) % 2].T
X = (1 - np.random.default_rng(0).random(1000) ** (1 / B)) ** (1 / A)


class WithOptimizer(Kumaraswamy):
    def __init__(self, build, *arguments):
        self.build, self.arguments = build, arguments

    def optimizer(self):
        return self.build(*self.arguments)


class Power(Kumaraswamy):
    """The density c·a·x^(c·a − 1), for a given scale c. Its estimate is a = −1/(c·mean log x)."""

    def __init__(self, scale):
        self.scale = scale

    def log_density(self, params, x):
        exponent = self.scale * params
        return jnp.sum(jnp.log(exponent) + (exponent - 1) * jnp.log(x))

    def guess(self, x, weights):
        return jnp.ones(x.shape[1])


@pytest.fixture(scope="module")
def best_likelihood():
    def loss(free):
        (a, b), share = np.exp(free[:4]).reshape(2, 2, 1), special.expit(free[4])
        return -np.log([share, 1 - share] @ (a * b * X ** (a - 1) * (1 - X**a) ** (b - 1))).sum()

    return -optimize.minimize(loss, np.r_[np.log(TRUTH.T).ravel(), 0]).fun


@pytest.mark.parametrize(
    "family",
    [
        WithOptimizer(optax.sgd, 1.0),
        WithOptimizer(optax.adam, 0.1),
        pytest.param(WithOptimizer(optax.sgd, 1e-3), marks=pytest.mark.slow),
        pytest.param(WithOptimizer(optax.sgd, 30.0), marks=pytest.mark.slow),
    ],
)
def test_any_optax_optimizer_reaches_the_maximum(family, best_likelihood):
    result = bj.fit(KEY, X, 2, family=family)
    assert result.status == bj.Status.CONVERGED
    assert result.log_likelihood == pytest.approx(best_likelihood, abs=0.01)


def test_an_optimizer_that_points_downhill_is_refused():
    with pytest.raises(ValueError, match="points downhill"):
        bj.fit(KEY, X, 2, family=WithOptimizer(optax.clip_by_global_norm, 1.0))


def test_a_run_that_cannot_climb_has_not_converged():
    class WrongSlope(Power):
        def log_density(self, params, x):
            value = super().log_density(params, x)
            return 2 * jax.lax.stop_gradient(value) - value

    assert bj.fit(KEY, X, 1, family=WrongSlope(1.0)).status == bj.Status.STALLED


def test_each_setting_gets_its_own_answer():
    family, estimate = Power(1.0), -1 / np.log(X).mean()
    first = bj.fit(KEY, X, 1, family=family, tol=1e-9).mixture
    family.scale = np.array([4.0])
    second = bj.fit(KEY, X, 1, family=family, tol=1e-9).mixture
    assert first.params.item() == pytest.approx(estimate, rel=1e-5)
    assert second.params.item() == pytest.approx(estimate / 4, rel=1e-5)
    assert (first.family, first.family == second.family) == (Power(1.0), False)


def test_laplaces_criterion_needs_no_shapes():
    chosen = bj.select(KEY, X, [1, 2], family=WithOptimizer(optax.sgd, 1.0), criterion="laplace")
    assert chosen.n_components == 2
