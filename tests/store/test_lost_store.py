"""A new file in a lost one's place has no history, so it must not say that all is well."""

import asyncio

import httpx
import pytest
from starlette.applications import Starlette
from streamlit.testing.v1 import AppTest

import kernwatch
from kernwatch import paths
from kernwatch.errors import JobError
from kernwatch.store.ingest import ingest
from kernwatch.web import api
from made_up import run


async def api_status():
    transport = httpx.ASGITransport(Starlette(routes=api.routes()))
    async with httpx.AsyncClient(transport=transport) as client:
        return (await client.get("http://127.0.0.1/api/alerts")).status_code


def overview():
    page = AppTest.from_file(paths.ROOT / "app.py").run(timeout=120)
    assert not page.exception
    return "".join(part.proto.body for part in page.get("html")[1:])


def test_no_alerts_are_given_until_it_is_rebuilt(history, cli):
    history.path.unlink()
    assert asyncio.run(api_status()) == 503
    ingest(history, [run("later", [], 20)])
    for command in (["alerts"], ["notify", "--dry-run"]):
        assert "was lost" in cli(*command, status=3).err
    client = kernwatch.open_store(history.path)
    for ask in (client.alerts, client.runs):
        with pytest.raises(JobError, match="kernwatch rebuild"):
            ask()
    assert asyncio.run(api_status()) == 503
    assert "was lost" in overview()

    cli("rebuild")
    assert "acknowledged" in [alert["state"] for alert in cli("alerts", "--format", "json").json()]
    assert asyncio.run(api_status()) == 200
