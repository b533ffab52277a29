import httpx
import pytest
from starlette.responses import PlainTextResponse

from surecall.api.middleware.access_control import AccessControlMiddleware
from surecall.store import open_store
from surecall.store.api_keys import ApiKeyStore

pytestmark = pytest.mark.anyio


@pytest.fixture
async def accounts(tmp_path):
    async with open_store(str(tmp_path / "store.db"), None) as store:
        yield store.accounts


async def send_request(middleware, peer="127.0.0.1", path="/v1/responses", **headers):
    """Calls the application directly, so the peers and hosts below are only labels."""
    transport = httpx.ASGITransport(middleware, client=(peer, 1234))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000") as client:
        return await client.post(path, headers=headers)


@pytest.mark.parametrize(
    ("request_options", "default_status", "open_status"),
    [
        ({}, 200, 200),
        ({"peer": "::1", "host": "[::1]:8000", "origin": "http://[::1]:8000"}, 200, 200),
        ({"peer": "::ffff:127.0.0.1", "host": "LOCALHOST:8000", "origin": "http://localhost:8000"}, 200, 200),
        ({"peer": "192.0.2.7"}, 403, 200),
        ({"peer": "192.0.2.7", "x-forwarded-for": "127.0.0.1"}, 403, 200),
        ({"x-forwarded-for": "192.0.2.7"}, 403, 200),
        ({"host": "rebound.test:8000", "origin": "http://rebound.test:8000"}, 403, 200),
        ({"host": "localhost.rebound.test"}, 403, 200),
        ({"host": "127.0.0.1.rebound.test"}, 403, 200),
        ({"host": "[broken"}, 403, 200),
        ({"origin": "https://page.test"}, 403, 403),
        ({"origin": "http://127.0.0.1:3000"}, 403, 403),
        ({"origin": "null"}, 403, 403),
    ],
)
async def test_server_without_keys_allows_only_trusted_sources(
    accounts, request_options, default_status, open_status
):
    middlewares = [
        AccessControlMiddleware(PlainTextResponse("served"), accounts, allow_open)
        for allow_open in (False, True)
    ]
    assert [
        (await send_request(middleware, **request_options)).status_code for middleware in middlewares
    ] == [default_status, open_status]


async def test_forbidden_error_suggests_key_and_key_lifts_restriction(accounts):
    middleware = AccessControlMiddleware(PlainTextResponse("served"), accounts, False)
    error_body = (await send_request(middleware, "192.0.2.7", "/v1/messages")).json()
    assert (error_body["type"], error_body["error"]["type"]) == ("error", "permission_error")
    assert "surecall keys create" in error_body["error"]["message"]
    ApiKeyStore(accounts._database).create_key("ann")
    assert (
        await send_request(middleware, "192.0.2.7", host="ai.test", origin="https://page.test")
    ).text == "served"
