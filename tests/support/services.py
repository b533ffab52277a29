"""Real PostgreSQL and Valkey servers on loopback, each with its data in a temporary directory."""

import asyncio
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
import valkey

from surecall.core.network import find_free_port

DEBIAN_POSTGRES = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
PROJECT_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
POLL_INTERVAL_SECONDS = 0.02


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


async def async_wait_until(condition, timeout_seconds=60):
    """`wait_until` in a thread, so that the event loop keeps running."""
    await asyncio.to_thread(wait_until, condition, timeout_seconds)


def find_program(*names):
    search_path = os.pathsep.join(map(str, [*DEBIAN_POSTGRES, os.environ["PATH"], PROJECT_TOOLS]))
    for name in names:
        if program := shutil.which(name, path=search_path):
            return Path(program).resolve().with_name(name)
    pytest.skip(f"{' or '.join(names)} is not installed")


class Service:
    """A server that a test may stop and start again on the same port."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.port = find_free_port()
        self.process_options = {}

    def start(self):
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.directory, stdout=log, stderr=log, **self.process_options
            )
        wait_until(self.is_responding)

    def is_responding(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        try:
            self.ping()
        except (psycopg.OperationalError, valkey.ConnectionError):
            return False
        return True

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(30)

    @contextmanager
    def simulate_outage(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @classmethod
    @contextmanager
    def run_service(cls):
        with tempfile.TemporaryDirectory(prefix="surecall-") as directory:
            service = cls(directory)
            service.start()
            try:
                yield service
            finally:
                service.stop()


class Postgres(Service):
    def __init__(self, directory):
        super().__init__(directory)
        initdb = find_program("initdb")
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            self.process_options = {"user": "nobody"}
            shutil.chown(directory, "nobody")
        options = ["-D", "data", "-U", "surecall", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [initdb, *options], cwd=directory, check=True, stdout=subprocess.DEVNULL, **self.process_options
        )
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.command = [initdb.with_name("postgres"), "-D", "data", "-c", "fsync=off", *address]
        self._database_numbers = itertools.count()

    def build_url(self, name):
        return f"postgres://surecall@127.0.0.1:{self.port}/{name}?sslmode=disable"

    def ping(self):
        psycopg.connect(self.build_url("postgres")).close()

    def create_database(self):
        name = f"test{next(self._database_numbers)}"
        with psycopg.connect(self.build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.build_url(name)


class Valkey(Service):
    def __init__(self, directory):
        super().__init__(directory)
        server = find_program("valkey-server", "redis-server")
        self.command = [server, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def ping(self):
        with valkey.from_url(self.url) as client:
            client.ping()
