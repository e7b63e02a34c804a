import os
import pathlib

import jax
import numpy as np
import pandas as pd
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the exhaustive cases")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [x for x in items if not x.get_closest_marker("slow")]


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Thousands of executables in one process exhaust its memory mappings."""
    yield
    jax.clear_caches()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[np.float64, np.float32], ids=["float64", "float32"])
def dtype(request):
    """Run in float64, and in float32 under JAX's default settings."""
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture
def x64_off():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def read_data():
    folder = os.environ.get("JAXCOND_DATA")
    if folder is None:
        pytest.skip("JAXCOND_DATA does not name the folder of reference data")
    return lambda name: pd.read_csv(pathlib.Path(folder) / name)
