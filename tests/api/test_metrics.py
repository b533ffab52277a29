import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from surecall.cli.server import build_application
from surecall.store import open_store
from surecall.store.api_keys import ApiKeyStore

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(tmp_path):
    async with open_store(str(tmp_path / "store.db"), None) as opened:
        yield opened


async def send_request(store, path="/metrics", peer="127.0.0.1", token=None, **options):
    """Calls the application directly, so `peer` is only a label."""
    transport = httpx.ASGITransport(build_application([], store, **options), client=(peer, 1234))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        return await client.get(path, headers={"authorization": f"Bearer {token}".encode()} if token else {})


async def test_metrics_count_responses(store):
    async def count_not_found():
        families = text_string_to_metric_families((await send_request(store)).text)
        samples = (
            sample for family in families for sample in family.samples if sample.name.endswith("_total")
        )
        return sum(sample.value for sample in samples if sample.labels == {"status": "404"})

    initial_count = await count_not_found()
    await send_request(store, "/missing")
    assert await count_not_found() == initial_count + 1


async def test_metrics_without_keys_are_loopback_only(store):
    assert (await send_request(store, peer="192.0.2.7")).status_code == 403


async def test_with_keys_metrics_require_their_own_secret(store):
    api_key = ApiKeyStore(store.accounts._database).create_key("ann")
    for token in (None, api_key, "None", "é"):
        for secret in (None, "", "scrape"):
            assert (await send_request(store, token=token, metrics_secret=secret)).status_code == 401
    response = await send_request(store, peer="192.0.2.7", token="scrape", metrics_secret="scrape")
    assert "surecall_http_replies" in response.text
