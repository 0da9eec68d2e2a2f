import json
import os
import stat
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import betajax as bj
from betajax import families
from betajax.cells.detection import measure_cells
from betajax.families import Beta, BetaBinomial, Dirichlet, DirichletMultinomial, MultivariateBeta
from betajax.io import load, save
from betajax.mixture import Mixture
from betajax.mixture.density import log_prob

FIXTURE = Path(__file__).parent / "fixtures" / "mixture_v1.json"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mixture.json"


def assert_round_trip(path, mixture):
    save(path, mixture)
    loaded = load(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(mixture)
    for found, saved in zip(jax.tree.leaves(loaded), jax.tree.leaves(mixture), strict=True):
        assert type(found) is np.ndarray
        assert (found.dtype, found.shape) == (saved.dtype, saved.shape)
        assert found.tobytes() == saved.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        (Beta(), (3, 2, 2)),
        (MultivariateBeta(), (3, 4)),
        (Dirichlet(), (3, 4)),
        (DirichletMultinomial(), (3, 4)),
        (BetaBinomial(), (3, 1, 2)),
    ],
)
def test_round_trip_is_exact_with_x64_off(path, family, shape, dtype):
    rng = np.random.default_rng(0)
    weights, params = rng.random(3).astype(dtype), rng.lognormal(0, 5, shape).astype(dtype)
    with jax.enable_x64(False):
        assert_round_trip(path, Mixture(family, weights, params))


def test_round_trip_of_cells_jax_leaves_and_batches(path):
    x = np.c_[np.random.default_rng(0).beta(0.3, 2, 500).round(2), np.full(500, 0.3)]
    mixture = Mixture(Beta(), [1], [[[1, 2], [3, 4]]], bounds=[(-1, 0.1), (0, 100)])
    mixture = mixture.replace(cells=measure_cells(x, None, mixture.cells, None))
    assert all(part.any() for part in jax.tree.leaves(mixture.cells))
    assert_round_trip(path, jax.device_put(mixture))
    assert_round_trip(path, jax.tree.map(lambda leaf: np.stack([leaf, leaf]), mixture))


@given(st.lists(st.floats(0, exclude_min=True, allow_infinity=False), min_size=3, max_size=3))
def test_any_positive_number_survives(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("saved") / "mixture.json"
    assert_round_trip(path, Mixture(Dirichlet(), values[:1], [values[1:]]))


class Joint(NamedTuple):
    shapes: np.ndarray
    correlation: np.ndarray


class Joined(Beta):
    Params = Joint

    def n_columns(self, params, batch_rank=0):
        return super().n_columns(params.shapes, batch_rank)


def test_a_family_is_saved_only_once_it_is_built_in(path, monkeypatch):
    mixture = Mixture(Joined(), [1], Joint(np.ones((1, 2, 2)), -np.eye(2)[None]))
    with pytest.raises(ValueError, match="Only the built-in families"):
        save(path, mixture)
    monkeypatch.setattr(families, "Joined", Joined, raising=False)
    monkeypatch.setattr(families, "__all__", [*families.__all__, "Joined"])
    assert_round_trip(path, mixture)


def test_version_1_file():
    mixture = load(FIXTURE)
    components = stats.beta([0.4, 9], [8, 3], scale=100)
    # The cell at 0 is half a unit wide.
    densities = np.array([components.cdf(0.5) / 0.5, components.pdf(60)])
    assert_allclose(log_prob(mixture, [0, 60]), np.log(densities @ [0.3, 0.7]), rtol=1e-12)
    assert mixture.cells.step.tolist() == [0.01]


def test_every_truncation_is_reported(path):
    content = FIXTURE.read_bytes().rstrip()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated"):
            load(path)


@pytest.mark.parametrize("content", [b"[1, 2]", b'{"a": 1}', b"a,b\n1,2\n", b"\x80\x04\x95\xff"])
def test_foreign_files(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a saved betajax mixture"):
        load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_another_program_saved_again(path, encoding):
    text = json.dumps(json.loads(FIXTURE.read_text(), parse_int=float), indent=4, sort_keys=True)
    path.write_text(text, encoding, newline="\r\n")
    assert load(path).weights.tolist() == [0.3, 0.7]


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("version", 6, "newer.*Upgrade"),
        ("version", "1", "not a number"),
        ("family", "Family", "knows only"),
        ("family", "Dirichlet", "must have shape"),
        ("weights", None, "weights must be an object"),
        ("weights.dtype", "object", "has dtype 'object'"),
        ("weights.values", [1], "one weight per component"),
        ("weights.values", 1, "one weight per component"),
        ("weights.values", [0, 0], "no weight is positive"),
        ("weights.values", [-1, 2], "must not be negative"),
        ("weights.values", ["0.3", True], "array of numbers"),
        ("weights.values", [float("nan"), 1], "not finite"),
        ("weights.values", [10**400, 1], "not finite"),
        ("params.values", [[[1, 2]], [[3]]], "rectangular"),
        ("params.values", [[[1, 2]], [[3, 0]]], "must be positive"),
        ("cells", {}, "cells must be an object"),
        ("cells.step.values", [0, 0], r"cells.step has shape \(2,\)"),
        ("cells.step.values", [-1], "negative"),
        ("cells.bounds.values", [[1, 0]], "low < high"),
    ],
)
def test_malformed_and_newer_files(path, place, value, message):
    entry = document = json.loads(FIXTURE.read_text())
    *parents, key = place.split(".")
    for parent in parents:
        entry = entry[parent]
    entry[key] = value
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=f"mixture.json .*{message}"):
        load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path.write_text("old")
    mixture = load(FIXTURE)
    with pytest.raises(ValueError, match=r"cannot be saved.*not finite"):
        save(path, mixture.replace(weights=[np.nan, np.nan]))
    with pytest.raises(TypeError, match=r"save\(path, mixture\)"):
        save(mixture, path)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        save(path.parent / "missing" / "mixture.json", mixture)
    with pytest.raises(OSError, match="not a regular file"):
        save(path.parent, mixture)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(path, mixture)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions and links")
def test_permissions_and_links_are_kept(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    save(str(path), load(FIXTURE))
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    save(link, Mixture(Dirichlet(), [1], [[1, 2]]))
    assert link.is_symlink()
    assert load(path).family == Dirichlet()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_family_keeps_its_settings(tmp_path):
    family = bj.CopulaBeta(shrinkage=2.0)
    mixture = bj.Mixture(family, [1.0], family.Params([[[2, 5], [4, 4]]], [[[1, 0.3], [0.3, 1]]]))
    bj.save(tmp_path / "copula.json", mixture)
    loaded = bj.load(tmp_path / "copula.json")
    assert loaded.family == family
    np.testing.assert_array_equal(loaded.params.correlation, mixture.params.correlation)


@pytest.mark.slow
def test_an_estimator_goes_on_after_it_is_loaded(path):
    x = np.random.default_rng(0).beta(2, 5, (1000, 2))
    model = bj.BetaMixture(bounds=np.array([0, 1]), random_state=np.random.RandomState(0))
    with pytest.raises(ValueError, match="not fitted"):
        save(path, model)
    save(path, model.fit(x, sample_weight=np.linspace(1, 2, 1000)))
    loaded = load(path)
    assert loaded.bic(x) == model.bic(x)
    assert loaded.random_state.rand() == model.random_state.rand()
    assert (loaded.partial_fit(x / 2).shapes_ == model.partial_fit(x / 2).shapes_).all()

    document = json.loads(path.read_text())
    for key, value in [("estimator", "Popen"), ("fit", {"os.system": {}}), ("parameters", 3)]:
        path.write_text(json.dumps(document | {key: value}))
        with pytest.raises(ValueError, match="malformed"):
            load(path)


def test_a_product_keeps_its_groups(path):
    family = bj.Product(a=(Dirichlet(), [2, 0]), b=(bj.Categorical(prior_rows=2), [1]))
    x = np.array([[0.25, 0, 0.75], [0.5, 1, 0.5], [0.75, 1, 0.25]] * 4)
    cells = bj.find_cells(x, family=family)
    assert cells.grid["a"][0] == 4
    params = {"a": [[2, 3]], "b": [[[0.1, 0.9]]]}
    assert_round_trip(path, Mixture(family, [1], params, cells))
    assert json.loads(path.read_text())["version"] == 3
