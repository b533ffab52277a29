import json

import pytest
from typer.testing import CliRunner

from support.server import start_server
from surecall.bench.simulator.checkpoints import create_k3_checkpoint
from surecall.cli import app
from surecall_models.registry import load_chat_format


@pytest.fixture(scope="session")
def k3_checkpoint(tmp_path_factory):
    return create_k3_checkpoint(tmp_path_factory.mktemp("k3"), None)


@pytest.fixture(scope="session")
def k3_format(k3_checkpoint):
    return load_chat_format(k3_checkpoint)


@pytest.fixture
def server():
    with start_server() as running_server:
        yield running_server


@pytest.fixture
def run_bench(tmp_path):
    """Runs `surecall bench run`. The result has the JSON as `report` and the HTML as `page`."""

    def invoke_command(*arguments, **environment):
        report, page = tmp_path / "report.json", tmp_path / "report.html"
        defaults = [
            "--concurrency",
            "1",
            "--rounds",
            "1",
            "--requests",
            "1",
            "--json",
            report,
            "--html",
            page,
        ]
        command = map(str, ["bench", "run", *defaults, *arguments])
        result = CliRunner().invoke(app, list(command), env=environment, catch_exceptions=False)
        result.report, result.page = json.loads(report.read_text()), page.read_text()
        return result

    return invoke_command


@pytest.fixture
def save_records(tmp_path):
    def write_file(*records, name="requests.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return write_file
