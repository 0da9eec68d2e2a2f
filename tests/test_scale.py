"""Data in chunks, in memory maps, and on several devices."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import chex
import numpy as np
import pytest

import betajax as bj
from betajax.data import chunks
from betajax.fitting.settings import EM
from betajax.fitting.survey import survey
from betajax.runtime import compiled
from tests import local_devices, sharded_fit
from tests.helpers import KEY, ROUNDED, THREE, assert_recovers, beta_log_prob, draw

X = draw(ROUNDED, 200_000).round(2)
ROOT = Path(__file__).parents[1]
TWO_DEVICES = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_X64": "1"}


@pytest.mark.slow
def test_chunks_and_memory_maps_reach_the_optimum(tmp_path, monkeypatch):
    whole = bj.fit(KEY, X, 3)
    np.save(tmp_path / "x.npy", X)
    monkeypatch.setattr(chunks, "_LARGE_MAP", 0)
    # Sorted, so that no one chunk stands for the whole. One is empty and one has a single row.
    pieces = np.split(np.sort(X, axis=0), [0, 1, 70_000, 140_000])
    for source in bj.Chunks(lambda: iter(pieces)), np.load(tmp_path / "x.npy", mmap_mode="r"):
        result = bj.fit(KEY, source, 3)
        assert result.status == bj.Status.CONVERGED
        assert_recovers(result.mixture, whole.mixture, shapes=2e-3, weights=1e-4)
        assert result.log_likelihood == pytest.approx(float(whole.log_likelihood), abs=0.2)


@pytest.mark.parametrize("limit", [0, 1e-4])
def test_chunks_show_the_same_cells_as_the_whole(limit):
    x = np.c_[draw(ROUNDED, 90_000).clip(limit, 1 - limit), X[:90_000], np.full(90_000, 0.3)]
    x[::7, 1] = np.nan
    seen = survey(bj.Chunks(np.split(x, 9)), bj.Beta.encoder, None, np.zeros(1, int))
    plain = bj.Mixture(bj.Beta(), [1], np.ones((1, 3, 2))).cells
    chex.assert_trees_all_close(seen.find_cells(bj.Beta.encoder, plain, None), bj.find_cells(x))
    assert seen.has_missing


def test_a_rare_column_of_large_chunks_is_not_left_out():
    x = np.random.default_rng(0).random((2_000_000, 3))
    x[12:, 1], x[2:, 2] = np.nan, np.nan
    seen = survey(bj.Chunks([x]), bj.Beta.encoder, None, np.zeros(1, int))
    plain = bj.Mixture(bj.Beta(), [1], np.ones((1, 3, 2))).cells
    assert seen.find_cells(bj.Beta.encoder, plain, None).varies.tolist() == [True, True, False]


def test_bad_chunks_are_named():
    with pytest.raises(ValueError, match="Row 3, column 0 holds 2,"):
        bj.fit(KEY, bj.Chunks([[0.1, 0.2], [0.3, 2]]), 1)
    with pytest.raises(TypeError, match="only once"):
        bj.Chunks(iter([X]))


@pytest.mark.slow
def test_two_processes_with_two_devices_each_give_the_single_device_fit():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.sharded_fit", address]
    workers = [
        subprocess.Popen([*command, rank], env=TWO_DEVICES, cwd=ROOT, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        fits = bj.fit(KEY, draw(THREE, 20_000), 3), bj.fit(KEY, sharded_fit.with_zeros(), 1)
        assert fits[1].mixture.masses.sum() == pytest.approx(0.3, abs=0.01)
        expected = [float(fit.log_likelihood) for fit in fits]
        for worker in workers:
            output = worker.communicate(timeout=600)[0]
            assert worker.returncode == 0
            assert list(map(float, output.split()[-2:])) == pytest.approx(expected, abs=2e-3)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


@pytest.mark.slow
def test_estimators_jit_and_chunks_on_two_devices_give_the_single_device_fit():
    command = [sys.executable, "-m", "tests.local_devices"]
    output = subprocess.check_output(command, env=TWO_DEVICES, cwd=ROOT, timeout=600)
    expected = float(bj.fit(KEY, local_devices.X, 3).log_likelihood)
    assert list(map(float, output.split())) == pytest.approx([expected] * 3, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_passes_in_threads_give_the_fit_of_one_loop_on_any_number_of_cores(monkeypatch, dtype):
    x = draw(THREE, 20_000).astype(dtype)
    in_one_loop = bj.fit(KEY, x, 3)
    monkeypatch.setattr(EM, "work_per_thread", 1)
    fits, passes = [], []
    for n_cores in (1, 5):
        monkeypatch.setattr(compiled, "count_cores", lambda n=n_cores: passes.append(1) or n)
        fits.append(bj.fit(KEY, x, 3))
    assert len(passes) == 2 * fits[0].n_iter
    np.testing.assert_array_equal(fits[0].mixture.params, fits[1].mixture.params)
    np.testing.assert_allclose(fits[0].mixture.params, in_one_loop.mixture.params, rtol=1e-3)
    expected = beta_log_prob(fits[0].mixture, x.astype(float)).sum()
    assert fits[0].log_likelihood == pytest.approx(expected, rel=1e-5)
