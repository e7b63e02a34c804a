"""Files from version 0.1.0 still open, and new pickles hold public names and every digit."""

import functools
import io
import json
import pickle
import zipfile

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxcond as jc
from tests.reference import assert_close, slow
from tests.stored.write import ARCHIVE, CASES, FOLDER

pytestmark = [
    pytest.mark.usefixtures("x64_off"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]

ANSWERS = json.loads((FOLDER / "answers.json").read_text())
FILES = {file.name: file.read_bytes() for file in zipfile.Path(ARCHIVE).iterdir()}
PYTREES = [name for name in CASES if f"{name}.eqx" in FILES]
FITS = {"process_fit", "table_fit", "factor_fit"}
COSTLY = FITS | {"regressor", "imputer"}
PUBLIC_MODULES = {"jaxcond", "jaxcond.kernels", "jaxcond.solvers", "jaxcond.sklearn"}


@functools.cache
def built(name):
    """Return a thing of the stored one's layout, with other numbers."""
    return CASES[name][0](2.0)


def unpickled(name):
    return pickle.loads(FILES[f"{name}.pkl"])


def template(name):
    if name in FITS:  # the length of the history is part of the layout
        return jax.tree.map(lambda x: x * 2 if eqx.is_inexact_array(x) else x, unpickled(name))
    return built(name)


def answers(name, thing):
    return [np.asarray(value, float) for value in CASES[name][1](thing)]


def assert_answers_as_stored(name, thing):
    """The stored answers were rounded to float32."""
    assert_close(answers(name, thing), [np.array(x) for x in ANSWERS[name]], tolerance=1e-5)


def assert_round_trip(name, thing):
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    copy = Recorder(io.BytesIO(pickle.dumps(thing))).load()
    assert {module for module in modules if module.startswith("jaxcond")} <= PUBLIC_MODULES
    assert type(copy) is type(thing)
    for after, before in zip(jax.tree.leaves(copy), jax.tree.leaves(thing), strict=True):
        if eqx.is_array(before):
            np.testing.assert_array_equal(after, before, strict=True)
    assert_close(answers(name, copy), answers(name, thing), tolerance=1e-14)


@pytest.mark.parametrize("name", CASES)
def test_an_old_pickle_answers_as_it_did(name):
    assert_answers_as_stored(name, unpickled(name))


@pytest.mark.parametrize("name", PYTREES)
def test_an_old_equinox_file_answers_as_it_did(name, tmp_path):
    (tmp_path / "old.eqx").write_bytes(FILES[f"{name}.eqx"])
    assert_answers_as_stored(name, jc.load(tmp_path / "old.eqx", template(name)))


@pytest.mark.parametrize("name", PYTREES)
def test_a_new_equinox_file_keeps_every_digit(name, tmp_path):
    thing = unpickled(name) if name in FITS else CASES[name][0](1.0)
    eqx.tree_serialise_leaves(tmp_path / "new.eqx", thing)
    copy = jc.load(tmp_path / "new.eqx", template(name))
    assert_close(answers(name, copy), answers(name, thing), tolerance=1e-14)


@pytest.mark.parametrize("name", [slow(name) if name in COSTLY else name for name in CASES])
def test_a_new_pickle_holds_public_names_and_every_digit(name):
    assert_round_trip(name, built(name))


@pytest.mark.parametrize("name", CASES)
def test_an_old_pickle_is_stored_again_under_public_names(name):
    assert_round_trip(name, unpickled(name))
