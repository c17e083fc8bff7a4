"""Equal questions are answered once, and no answer misses a write that was done before."""

import asyncio
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.applications import Starlette

from kernwatch.web import api
from kernwatch.web.cache import AnswerCache, RequestQueues


@pytest.fixture
def answered(story_store, db, monkeypatch):
    """Counts how often /api/alerts is computed."""
    shutil.copyfile(story_store.path, db)
    monkeypatch.setenv("KERNWATCH_TOKEN", "open-sesame")
    monkeypatch.setattr(api, "_QUEUES", RequestQueues())
    calls, real = [], api.alert_records
    monkeypatch.setattr(api, "alert_records", lambda *a, **k: calls.append(1) or real(*a, **k))
    return calls


def with_client(scenario):
    async def run():
        transport = httpx.ASGITransport(Starlette(routes=api.routes()))
        headers = {"Authorization": "Bearer open-sesame"}
        options = {"base_url": "http://127.0.0.1/api/", "headers": headers}
        async with httpx.AsyncClient(transport=transport, **options) as client:
            await asyncio.wait_for(scenario(client), 120)

    asyncio.run(run())


async def states(client):
    return {alert["id"]: alert["state"] for alert in (await client.get("alerts?all")).json()}


def test_equal_questions_on_an_unchanged_store_are_answered_once(answered):
    async def scenario(client):
        first, *others = await asyncio.gather(*(states(client) for _ in range(20)))
        assert first and others == [first] * 19 and await states(client) == first
        assert len(answered) == 1
        assert len((await client.get("alerts?kind=regression")).json()) < len(first)

    with_client(scenario)


def test_a_write_holds_up_no_reader_and_none_misses_a_finished_one(answered, monkeypatch):
    written, may_end, real = threading.Event(), threading.Event(), api.triage

    def slow_triage(*arguments, **options):
        found = real(*arguments, **options)
        written.set()
        assert may_end.wait(120)
        return found

    monkeypatch.setattr(api, "triage", slow_triage)

    async def scenario(client):
        before = await states(client)
        ours, theirs = [name for name, state in before.items() if state == "open"][:2]
        write = asyncio.create_task(client.post("triage", json={"id": ours, "state": "accepted"}))
        await asyncio.to_thread(written.wait, 120)
        assert (await states(client), len(answered)) == (before, 1)
        subprocess.run(
            [sys.executable, "-m", "kernwatch", "triage", theirs, "accepted"], check=True
        )
        assert (await states(client))[theirs] == "accepted"
        may_end.set()
        assert (await write).status_code == 200
        await client.post("triage", json={"id": ours, "state": "acknowledged"})
        assert (await states(client))[ours] == "acknowledged"

    with_client(scenario)


def test_those_who_arrive_during_an_answer_share_the_next():
    async def scenario():
        queues, begun, may_end, count = RequestQueues(), asyncio.Event(), asyncio.Event(), []

        async def compute():
            count.append(len(count) + 1)
            begun.set()
            await may_end.wait()
            return count[-1]

        first = asyncio.create_task(queues.answer("a", compute))
        await begun.wait()
        later = [asyncio.create_task(queues.answer("a", compute)) for _ in range(5)]
        await asyncio.sleep(0)
        may_end.set()
        assert await asyncio.gather(first, *later) == [1, 2, 2, 2, 2, 2]

    asyncio.run(scenario())


def test_visitors_wait_for_one_computation_and_a_failure_is_not_kept():
    cache, calls, together = AnswerCache(2), [], threading.Barrier(8)

    def visit(_):
        together.wait()
        return cache.get(1, "a", lambda: calls.append(threading.Event().wait(0.05)) or len(calls))

    with pytest.raises(ZeroDivisionError):
        cache.get(1, "a", lambda: 1 / 0)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(visit, range(8))) == [1] * 8
    assert cache.get(2, "a", lambda: "new") == "new"
