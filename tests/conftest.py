import os
import pathlib

import jax
import numpy as np
import pandas as pd
import pytest

import jaxcond as jc
from jaxcond.boundary.platform import shaped_for

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)

UNOPTIMISED = {
    "factors",
    "hard_fits",
    "integrations",
    "kernels",
    "labels",
    "programs",
    "properties",
    "regressor",
    "resources",
    "solvers",
    "stored",
}


def pytest_addoption(parser):
    parser.addoption("--costly", action="store_true", help="also run the tests that compile long")
    parser.addoption("--slow", action="store_true", help="run those, and the exhaustive cases")
    parser.addoption("--shaped-for", help="take this platform's code paths, such as gpu, anywhere")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--slow"):
        return
    left_out = {"slow"} if config.getoption("--costly") else {"slow", "costly"}
    skipped = [x for x in items if any(map(x.get_closest_marker, left_out))]
    config.hook.pytest_deselected(items=skipped)
    items[:] = [x for x in items if x not in skipped]


@pytest.fixture(autouse=True)
def release_compiled_code():
    """Each executable holds up to hundreds of memory maps, and a process may have only 65,530."""
    yield
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def skip_the_optimiser(request):
    """Compiling is most of a test's time. These modules test what happens before XLA optimises."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, before or request.path.stem.removeprefix("test_") in UNOPTIMISED)
    yield
    jax.config.update(name, before)


@pytest.fixture(autouse=True, scope="session")
def platform_paths(request):
    with shaped_for(request.config.getoption("--shaped-for")):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[np.float64, np.float32], ids=["float64", "float32"])
def dtype(request):
    """Run in float64, and in float32 throughout with x64 off."""
    with jax.enable_x64(request.param == np.float64), jc.working_dtype(request.param):
        yield request.param


@pytest.fixture
def on_cpu(request):
    """For a test of the CPU's own paths and sizes."""
    if request.config.getoption("--shaped-for"):
        pytest.skip("another platform's paths were asked for")
    with jax.default_device("cpu"):
        yield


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
