"""A server on loopback whose processes end with this process."""

import http.client
import math
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import IO

import msgspec

from surecall.worker.config import WorkerConfig
from surecall.worker.launcher import PYTHON_MODULE

POLL_INTERVAL_SECONDS = 0.2


def build_worker_command(worker: WorkerConfig) -> list[str]:
    return [*PYTHON_MODULE, "surecall.worker", msgspec.json.encode(worker).decode()]


class ServerProcess:
    def __init__(
        self, command: Sequence[str], port: int, environment: Mapping[str, str], log: IO[bytes] | None = None
    ) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        # Its own session, so that Ctrl-C reaches only this process and running requests can finish first.
        self.watchdog = subprocess.Popen(
            [*PYTHON_MODULE, "surecall.worker.watchdog", *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    @property
    def exit_status(self) -> int | None:
        return self.watchdog.poll()

    def is_healthy(self) -> bool:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=2)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def wait_until_healthy(self, timeout_seconds: float = math.inf) -> bool:
        """False if the server exits first, or the timeout expires."""
        deadline = time.monotonic() + timeout_seconds
        while not self.is_healthy():
            if self.exit_status is not None or time.monotonic() > deadline:
                return False
            time.sleep(POLL_INTERVAL_SECONDS)
        return True

    def stop(self) -> None:
        """Returns once every process of the server has ended."""
        assert self.watchdog.stdin
        self.watchdog.stdin.close()
        self.watchdog.wait()
