"""Run the manual's methylation recipe, as it is printed, on real data."""

from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import betajax as bj
from tests.test_docs import BLOCK, ROOT

GRID = np.linspace(0, 1, 401)


@pytest.fixture(scope="module")
def recipe(data_dir):
    code, names = BLOCK.findall((ROOT / "docs/recipes.md").read_text("utf-8"))[0], {}
    with jax.enable_x64(False):  # The manual's readers have JAX's default.
        exec(compile(code, "recipes.md", "exec"), names)
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def _single_precision():
    with jax.enable_x64(False):
        yield


def peaks(values):
    """Find the outer peaks without a mixture, by a kernel estimate."""
    density = stats.gaussian_kde(values[~np.isnan(values)], 0.05)(GRID)
    return [GRID[np.where(side, density, 0).argmax()] for side in (GRID < 0.3, GRID > 0.7)]


def assert_sound_states(mixture):
    assert (np.diff(bj.states(mixture, GRID)) >= 0).all()
    values = np.array([0, 0.08, 0.35, 0.65, 0.92, 1, np.nan])
    assert_array_equal(bj.states(mixture, values), [0, 0, 1, 1, 2, 2, -1])


@pytest.mark.parametrize("array", range(12))
def test_type_two_probes_are_corrected_on_the_melon_arrays(recipe, data_dir, array):
    values = pd.read_csv(data_dir / "methylation/melon_betas.csv", index_col=0).iloc[:, array]
    probes = pd.read_csv(data_dir / "methylation/melon_probes.csv", index_col=0)
    types = probes["INFINIUM_DESIGN_TYPE"][values.index]
    first, second = (values[types == kind].to_numpy() for kind in ("I", "II"))
    reference, own = recipe.fit_states(first), recipe.fit_states(second)
    assert_sound_states(reference)
    assert_sound_states(own)

    assert 0.63 <= recipe.correct(np.array(0.6), own, reference) <= 0.67
    assert (np.diff(recipe.correct(GRID, own, reference)) > 0).all()
    corrected = recipe.correct(np.r_[second, np.nan], own, reference)
    assert_array_equal(np.isnan(corrected), [*np.isnan(second), True])
    assert (abs(np.subtract(peaks(second), peaks(first))) > 0.03).all()
    assert_allclose(peaks(corrected), peaks(first), atol=0.02)


@pytest.mark.slow
def test_states_of_tumour_arrays(recipe, data_dir):
    table = pd.read_csv(data_dir / "methylation/betaclust_pca_methylation.csv", index_col=0)
    for values in table.to_numpy().T:
        assert_sound_states(recipe.fit_states(values))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test1", "test2", "control1", "control2"])
def test_states_of_sequenced_shares(recipe, data_dir, name):
    table = pd.read_csv(data_dir / f"methylation/methylkit/{name}.myCpG.txt", sep="\t")
    mixture = recipe.fit_states(table["freqC"].to_numpy() / 100)
    assert_sound_states(mixture)
    with pytest.raises(ValueError, match="peak on each side"):
        recipe.correct(GRID, mixture, mixture)
