import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from betajax.runtime.programs import make_room

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_dir():
    if "BETAJAX_DATA" not in os.environ:
        pytest.skip("BETAJAX_DATA is not set")
    return Path(os.environ["BETAJAX_DATA"])


@pytest.fixture(autouse=True)
def _bound_compiled_programs():
    """Free compiled programs before they use up the memory maps that Linux allows a process."""
    yield
    make_room(object())
