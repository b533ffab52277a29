"""Writes the revision_0001.* files beside this script. It needs the code of commit 9812894:

mkdir OLD && git archive 9812894 | tar -x -C OLD
PYTHONPATH=OLD/server:OLD/tests python tests/data/create_revision_0001.py
"""

import json
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
from surecall.store.keys import Keys

from support.server import serving
from support.services import Postgres, find_program
from surecall.store.database import Database

OUTPUT_DIRECTORY = Path(__file__).parent
TOOLS = [{"type": "function", "name": "read", "parameters": {"properties": {"size": {"type": "number"}}}}]


def populate_database(url):
    """Return the API keys and the responses, by name."""
    api_keys, responses = {}, {}
    with serving(database=url) as server, closing(Database(url)) as database:

        def create_response(name, owner, previous=None, has_call=False, **fields):
            items = [{"role": "user", "content": f"{name}-question é😀"}]
            previous_body = responses[previous]["body"] if previous else {"id": None, "output": []}
            for item in previous_body["output"]:
                if item["type"] == "function_call":
                    result = {"call_id": item["call_id"], "output": f"{name}-result"}
                    items.insert(0, {"type": "function_call_output", **result})
            calls = [("read", {"size": 12345678901234567890})] if has_call else []
            server.engine.say(reasoning=f"{name}-reasoning", text=f"{name}-answer", calls=calls)
            body = {"model": server.model, "input": items, "previous_response_id": previous_body["id"]}
            headers = {"x-api-key": api_keys.get(owner, "")}
            response = httpx.post(
                f"{server.url}/v1/responses", json=body | {"tools": TOOLS} | fields, headers=headers
            )
            responses[name] = {"owner": owner, "body": response.raise_for_status().json()}

        create_response("keyless", None)
        keys = Keys(database)
        api_keys["ann"] = keys.create("ann", balance=100_000, rpm=600, concurrency=4)
        api_keys |= {name: keys.create(name) for name in ("bob", "revoked")}
        create_response("root", "ann", has_call=True, include=["reasoning.encrypted_content"])
        create_response("child", "ann", "root", instructions="Be brief.")
        create_response("sibling", "ann", "root", metadata={f"key{index}": "x" for index in range(17)})
        create_response("deleted", "ann", "child", has_call=True)
        create_response("orphan", "ann", "deleted")
        create_response("truncated", "ann", "orphan", max_output_tokens=2)
        create_response("other", "bob")
        create_response("unreachable", "revoked")
        path = f"/v1/responses/{responses.pop('deleted')['body']['id']}"
        httpx.delete(server.url + path, headers={"x-api-key": api_keys["ann"]}).raise_for_status()
        keys.revoke("revoked")
    return {"api_keys": api_keys, "responses": responses}


def write_fixture(backend, statements, manifest):
    (OUTPUT_DIRECTORY / f"revision_0001.{backend}.sql").write_text("\n".join(statements) + "\n")
    (OUTPUT_DIRECTORY / f"revision_0001.{backend}.json").write_text(json.dumps(manifest) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        manifest = populate_database(f"{directory}/store.db")
        write_fixture("sqlite", sqlite3.connect(f"{directory}/store.db").iterdump(), manifest)
    with Postgres.running() as postgres:
        manifest = populate_database(url := postgres.new_database())
        dump = subprocess.check_output([find_program("pg_dump"), "--inserts", "--no-owner", url], text=True)
        lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\", "SET "))]
        write_fixture("postgres", lines, manifest)
