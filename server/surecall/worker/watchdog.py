"""Runs a command, and leaves none of its processes behind.

The watchdog stops the command when its own standard input closes, which happens even if its parent is killed.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

SHUTDOWN_TIMEOUT_SECONDS = 15


def kill_session() -> None:
    """Kill the rest of the session that this process leads. vLLM's engine has its own process group."""
    for pid in {int(path.name) for path in Path("/proc").glob("[0-9]*")} - {os.getpid()}:
        with suppress(ProcessLookupError):
            if os.getsid(pid) == os.getpid():
                os.kill(pid, signal.SIGKILL)


def run_watchdog(command: list[str]) -> int:
    should_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: should_stop.set())
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def watch_child() -> None:
        child.wait()
        should_stop.set()

    def watch_parent() -> None:
        os.read(0, 1)
        should_stop.set()

    for watch in (watch_child, watch_parent):
        threading.Thread(target=watch, daemon=True).start()
    should_stop.wait()
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(SHUTDOWN_TIMEOUT_SECONDS)
    kill_session()
    child.kill()
    status = child.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(run_watchdog(sys.argv[1:]))
