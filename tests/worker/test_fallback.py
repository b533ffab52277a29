"""The launcher's fallbacks, with small programs in place of vLLM."""

import subprocess
import sys

import pytest

LAUNCHER = """
import os, sys
from surecall.worker.fallback import Command, run_with_fallbacks
from surecall.worker.decoding_modes import DecodingMode
programs = enumerate(sys.argv[1:])
commands = [Command(DecodingMode(f"mode {i}"), [sys.executable, "-c", code]) for i, code in programs]
run_with_fallbacks(commands, dict(os.environ))
"""
REPORT_STARTED = "from surecall.worker.settings import read_settings; read_settings().report_started()"
WAIT = "import time; print('running', flush=True); time.sleep(60)"


def start_launcher(*programs):
    return subprocess.Popen(
        [sys.executable, "-c", LAUNCHER, *programs], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def test_a_crash_before_the_start_falls_back_to_the_next_mode():
    with start_launcher("exit(3)", "import os; os.abort()", "print('plain')") as launcher:
        output, errors = launcher.communicate()
    assert (launcher.returncode, output) == (0, "plain\n")
    assert "status 3 while starting with mode 0" in errors


def test_a_crash_after_the_start_ends_the_launcher():
    with start_launcher(f"{REPORT_STARTED}; exit(3)", "print('plain')") as launcher:
        assert (launcher.communicate()[0], launcher.returncode) == ("", 3)


@pytest.mark.parametrize("stop", [subprocess.Popen.terminate, subprocess.Popen.kill])
def test_stopping_the_launcher_stops_its_child_and_starts_no_other(stop):
    with start_launcher(WAIT, "print('plain')") as launcher:
        assert launcher.stdout.readline() == "running\n"
        stop(launcher)
        # The child holds the pipes open for as long as it runs.
        assert launcher.communicate(timeout=30)[0] == ""
