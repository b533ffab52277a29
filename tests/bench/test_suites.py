"""Each suite starts by its documented command."""

import runpy
import sys

import pytest

REQUIRED_MODULES = {
    "accounts": [],
    "accuracy": ["torch"],
    "frontend": [],
    "local_engine": ["torch", "outlines"],
    "sampling_kernel": ["triton"],
}


@pytest.mark.parametrize("suite", REQUIRED_MODULES)
def test_suite_prints_its_help(suite, monkeypatch, capsys):
    for module_name in REQUIRED_MODULES[suite]:
        pytest.importorskip(module_name)
    monkeypatch.setattr(sys, "argv", [suite, "--help"])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module(f"surecall.bench.suites.{suite}", run_name="__main__")
    assert exit_info.value.code == 0
    assert "Usage:" in capsys.readouterr().out
