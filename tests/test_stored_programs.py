"""Programs on disk: they are found again, and no state of the directory gives a wrong answer."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special

import betajax as bj
from betajax.runtime import compiled, fingerprint, store
from betajax.runtime.compiled import on_compilation
from tests.helpers import KEY, THREE, beta_log_prob, draw
from tests.kumaraswamy import Kumaraswamy

ROOT = Path(bj.__file__).parents[1]
X = draw(THREE, 20)
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits.")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "programs"))
    compiled._memory.cache_clear()
    return tmp_path / "programs"


def compiles(call=lambda: bj.log_prob(THREE, X), expected=None):
    """Call as a new process would, check the answer, and tell whether that took a compilation."""
    events = []
    compiled._memory.cache_clear()
    with on_compilation(lambda: events.append(1)):
        found = call()
    np.testing.assert_allclose(
        found, beta_log_prob(THREE, X) if expected is None else expected, 1e-4
    )
    return bool(events)


def test_a_stored_program_gives_the_same_bits_and_ordinary_arrays(folder):
    first = bj.log_prob(THREE, X)
    assert not compiles()
    again = bj.log_prob(THREE, X)
    np.testing.assert_array_equal(again, first)
    chosen = jax.jit(lambda a: jax.lax.cond(a[0] > 9, lambda: a, lambda: np.zeros(20)))(again)
    assert not chosen.any()


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    assert compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles()
    assert not compiles()


def test_an_entry_under_another_name_is_not_run(folder):
    compiles()
    (density,) = folder.iterdir()
    bj.responsibilities(THREE, X)
    (other,) = set(folder.iterdir()) - {density}
    other.replace(density)
    assert compiles()


@posix
def test_nothing_is_read_that_others_can_write(folder, monkeypatch):
    compiles()
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert compiles()
    folder.chmod(0o770)
    assert compiles()
    folder.chmod(0o700)
    assert not compiles()
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    assert compiles()


def test_a_directory_that_cannot_be_made_only_costs_time(folder):
    folder.write_text("a file")
    assert [compiles(), compiles()] == [True, True]
    assert folder.read_text() == "a file"


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store.os, "replace", refuse)
    assert compiles()
    assert list(folder.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is for Linux.")
def test_the_variables_move_the_directory_or_turn_it_off(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(store.VARIABLE, "off")
    assert compiles()
    assert list(tmp_path.iterdir()) == []
    monkeypatch.delenv(store.VARIABLE)
    assert [compiles(), compiles()] == [True, False]
    assert len(list((tmp_path / "betajax").iterdir())) == 1


def test_the_least_recent_entries_go_and_other_files_stay(folder, monkeypatch):
    compiles()
    (old,) = folder.iterdir()
    os.utime(old, (0, 0))
    notes = folder / "notes.program"
    notes.write_bytes(bytes(10**6))
    os.utime(notes, (0, 0))
    monkeypatch.setattr(store, "SIZE_LIMIT", 1.5 * old.stat().st_size)
    bj.log_prob(THREE, X[:19])
    assert (old.exists(), notes.exists(), len(list(folder.iterdir()))) == (False, True, 2)


def test_settings_and_the_installation_are_part_of_the_name(folder, monkeypatch):
    compiles()
    with jax.default_matmul_precision("bfloat16"):
        assert compiles()
    names = {fingerprint.fingerprint("a program")}
    for owner, name, value in [
        (fingerprint, "_SOURCE_HASH", "edited"),
        (fingerprint, "_processor", lambda: "another"),
        (fingerprint.jax, "__version__", "9"),
        (fingerprint.jaxlib, "__version__", "9"),
        (fingerprint.os, "environ", {"XLA_FLAGS": "--xla_cpu_enable_fast_math"}),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            patch.setattr(fingerprint, "_installation", fingerprint._installation.__wrapped__)
            names.add(fingerprint.fingerprint("a program"))
    assert len(names) == 6
    assert fingerprint.fingerprint(bj.CopulaBeta(0.1)) != fingerprint.fingerprint(bj.CopulaBeta())


def test_a_users_family_is_not_stored(folder):
    class Edited(bj.Beta):
        pass

    bj.log_prob(bj.Mixture(Kumaraswamy(), [1.0], np.ones((1, 2, 2))), X)
    bj.log_prob(bj.Mixture(Edited(), THREE.weights, THREE.params), X)
    assert not folder.exists()


@pytest.mark.slow
def test_clearing_jaxs_caches_reaches_the_programs(folder):
    shift = 0

    class Shifted(Kumaraswamy):
        def log_density(self, params, x):
            return super().log_density(params, x) + shift

    mixture = bj.Mixture(Shifted(), [1.0], np.ones((1, 2, 2)))
    before, shift = bj.log_prob(mixture, X), 1
    jax.clear_caches()
    np.testing.assert_allclose(bj.log_prob(mixture, X), before + 1)


@pytest.mark.slow
def test_a_program_that_jaxs_own_cache_holds_is_stored_whole(tmp_path):
    code = "import betajax as bj; print(bj.special.betainc(2, 3, 0.5))"
    for ours in ("off", tmp_path / "a", tmp_path / "b", tmp_path / "b"):
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            store.VARIABLE: str(ours),
        }
        shown = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=ROOT)
        assert float(shown) == pytest.approx(11 / 16, rel=1e-5)
    assert any((tmp_path / "b").iterdir())


def test_programs_beyond_the_limit_leave_the_memory_and_jax_keeps_its_own(folder, monkeypatch):
    traces = []
    own = jax.jit(lambda x: traces.append(1) or x)
    own(X)
    monkeypatch.setattr(compiled, "MEMORY_LIMIT", 1)
    for n in (3, 4, 5):
        np.testing.assert_allclose(bj.special.betainc(2, 3, X[:n]), special.betainc(2, 3, X[:n]))
    own(X)
    assert (len(compiled._memory.entries), len(traces)) == (1, 1)


@pytest.mark.slow
def test_verbose_says_that_a_wait_is_compilation(folder, capsys):
    for expected in (True, False):
        bj.BetaMixture(1, verbose=1).fit(X)
        shown = capsys.readouterr().err
        assert ("compiling" in shown) == expected
        assert "compiling" not in shown.rsplit("\r", 1)[-1]


@pytest.mark.slow
def test_nearby_sizes_share_their_programs():
    def use(n_rows, n_components):
        x = draw(THREE, n_rows)
        assert bj.fit(KEY, x, n_components).mixture.n_components == n_components
        mixture = THREE.replace(
            weights=THREE.weights[: n_components - 5], params=THREE.params[: n_components - 5]
        )
        bj.criteria(mixture, x)
        assert bj.standard_errors(mixture, x).params.shape == mixture.params.shape

    use(900, 7)
    events = []
    with on_compilation(lambda: events.append(1)):
        use(1100, 8)
    assert events == []


SCRIPT = """
import sys, numpy as np, betajax as bj
from betajax.runtime.compiled import on_compilation
x, events = np.random.default_rng(0).beta(2, 3, (int(sys.argv[1]), 2)), []
with on_compilation(lambda: events.append(1)):
    model = bj.BetaMixture(1, random_state=0).fit(x)
    print(model.shapes_.tobytes().hex(), model.standard_errors(x).params.tobytes().hex())
print(len(events))
"""


@pytest.mark.slow
def test_two_processes_at_once_and_then_two_that_compile_nothing(folder):
    def run_together(*sizes):
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", SCRIPT, str(n)],
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for n in sizes
        ]
        outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
        assert errors == ("", "")
        return [output.splitlines() for output in outputs]

    first, second = run_together(200, 200)
    again, similar = run_together(200, 230)
    assert first[0] == second[0] == again[0] != similar[0]
    assert again[1] == similar[1] == "0"
