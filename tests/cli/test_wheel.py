"""The contents and declared dependencies of the wheel."""

import ast
import re
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT / top).as_posix(): path
    for top in ("server", "models", "kernels")
    for path in (ROOT / top).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
}


def test_the_wheel_has_every_source_and_data_file(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == SOURCES.keys()
    assert {".toml", ".jinja", ".html", ".js", ".jsonl"} < {Path(name).suffix for name in packed}


def find_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    declared = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"] + extras}
    modules = {
        module for path in SOURCES.values() if path.suffix == ".py" for module in find_imported_packages(path)
    }
    # torch's CUDA builds bring the version of Triton that they need.
    modules -= {*sys.stdlib_module_names, "surecall", "surecall_models", "surecall_kernels", "triton"}
    provided = {
        module
        for module, names in packages_distributions().items()
        if declared & {name.lower().replace("_", "-") for name in names}
    }
    assert modules - provided == set()
