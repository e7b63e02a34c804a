"""The docs, the examples, the package and its layers."""

import ast
import os
import pathlib
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import jaxcond as jc
from tests.reference import assert_close

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]
LAYERS = [
    {"branching", "extras"},
    {"boundary"},
    {"parameters", "linalg"},
    {"covariance"},
    {"gaussian"},
    {"kernels"},
    {"gp"},
    {"fitting", "solvers"},
    {"sklearn", "numpyro", "plot", "__init__"},
]


def run(*args, cwd=ROOT, path=ROOT):
    environment = os.environ | {"PYTHONPATH": str(path), "MPLBACKEND": "Agg"}
    result = subprocess.run(
        [sys.executable, *args], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs_runs(page, x64_off):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, page.name, "exec"), {"__name__": __name__})


def test_the_api_reference_is_current():
    assert (
        runpy.run_path(ROOT / "docs/make_api.py")["reference"]()
        == (ROOT / "docs/api.md").read_text()
    )


def test_imports_run_down_the_layers():
    level = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for file in ROOT.glob("jaxcond/**/*.py"):
        own = file.relative_to(ROOT / "jaxcond").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxcond."):
                other = node.module.split(".")[1]
                assert other == own or level[other] < level[own], f"{file} imports {node.module}"


def test_quickstart(tmp_path):
    output = run(ROOT / "examples/quickstart.py", cwd=tmp_path)
    assert 378 < float(re.search(r"2010: ([\d.]+)", output)[1]) < 392  # it was about 388
    assert (tmp_path / "forecast.png").exists()


@pytest.mark.costly
def test_sampling_hyperparameters():
    assert float(run("examples/hyperparameters.py").split()[-1]) == pytest.approx(0.2, abs=0.04)


@pytest.mark.costly
def test_two_processes_fit_the_same_model_as_one():
    score, mean = re.search(
        r"log-likelihood (\S+), mean (.*)", run("examples/distributed.py")
    ).groups()
    load_rows = runpy.run_path(ROOT / "examples/distributed.py")["load_rows"]
    fit = jc.fit_gaussian(np.vstack([load_rows(0), load_rows(1)]))
    actual = float(score), np.array(ast.literal_eval(mean))
    assert_close(actual, (fit.log_likelihood, fit.model.mean), tolerance=1e-6)


@pytest.mark.slow
def test_the_accelerator_command_runs_on_cpu():
    output = run("-m", "bench", "--accelerator")
    assert "Matérn-3/2 likelihood" in output
    assert "FAILED" not in output


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_wheel_or_a_git_url_installs(source, tmp_path):
    run(
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "-w",
        tmp_path,
        ROOT if source == "wheel" else f"git+{ROOT.as_uri()}",
    )
    run("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    code = "import jaxcond as jc; g = jc.Gaussian(0, [[2, 1], [1, 2]])\n"
    code += "print(jc.__file__, jc.condition(g, [0], [4]).mean)"
    file, mean = run("-c", code, cwd=tmp_path, path=tmp_path / "site").split()
    assert pathlib.Path(file).with_name("py.typed").is_relative_to(tmp_path)
    assert pathlib.Path(file).with_name("py.typed").exists()
    assert float(mean.strip("[]")) == pytest.approx(2)
