"""Tests the agent service on a scripted engine, which needs no model. Run it with `pytest examples`."""

import asyncio
import json

from agent_service import create_app
from fastapi.testclient import TestClient

from headrace import EngineOverloaded
from headrace.testing import scripted_engine

KEYS = {"ada": "key-1", "bo": "key-2"}
ADA, BO = ({"x-api-key": key} for key in KEYS.values())


def test_each_user_has_their_own_notes():
    save, recall = {"name": "remember", "arguments": {"note": "Buy tea"}}, {"name": "recall", "arguments": {}}
    engine = scripted_engine([save, "Noted.", recall, "Tea.", recall, "Nothing."])
    with TestClient(create_app(engine, KEYS)) as client:
        answers = [client.post("/ask", json={"text": "Hi"}, headers=user).json() for user in (ADA, ADA, BO)]
    assert answers == [{"answer": "Noted."}, {"answer": "Tea."}, {"answer": "Nothing."}]
    recalled = [(request.params.tenant, request.prompt[-1]["content"]) for request in engine.requests[3::2]]
    assert recalled == [("ada", '["Buy tea"]'), ("bo", "[]")]


def test_a_plan_grows_line_by_line():
    plan = {"title": "Tea", "steps": ["Boil the water", "Pour"]}
    with TestClient(create_app(scripted_engine([plan]), KEYS)) as client:
        lines = client.post("/plan", json={"text": "Make tea"}, headers=ADA).text.splitlines()
    assert {"title": "Tea"} in map(json.loads, lines) and json.loads(lines[-1]) == plan


def test_refusals_have_their_status():
    with TestClient(create_app(scripted_engine([EngineOverloaded("Full.")], max_context=900), KEYS)) as client:
        assert client.post("/plan", json={"text": "Hi"}).status_code == 401
        assert client.post("/plan", json={"text": "Hi"}, headers=ADA).status_code == 429
        assert client.post("/plan", json={"text": "?" * 999}, headers=ADA).status_code == 400


def test_the_model_hears_of_its_bad_call_and_the_user_of_a_reply_that_was_cut_off():
    script = [{"name": "remember", "arguments": {}}, "Sorry.", "?" * 999, {"title": "?" * 999, "steps": []}]
    with TestClient(create_app(engine := scripted_engine(script), KEYS)) as client:
        fixed, cut, plan = (client.post(path, json={"text": "Hi"}, headers=ADA) for path in ("/ask", "/ask", "/plan"))
    assert fixed.json() == {"answer": "Sorry."} and "note" in engine.requests[1].prompt[-1]["content"]
    assert cut.status_code == 502 and "cut off" in json.loads(plan.text.splitlines()[-1])["error"]


def test_a_key_is_a_tenant_in_anthropics_api_too():
    engine, body = scripted_engine(["Hello."]), {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    with TestClient(create_app(engine, KEYS)) as client:
        assert client.post("/llm/v1/messages", json=body, headers=BO).json()["content"][0]["text"] == "Hello."
    assert engine.requests[0].params.tenant == "bo"


def test_a_client_that_leaves_frees_its_request():
    async def leave_early():
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": b'{"text": "Hi"}'})

        async def send(message):
            incoming.put_nowait({"type": "http.disconnect"})

        headers = [(b"content-type", b"application/json"), (b"x-api-key", b"key-1")]
        scope = {"type": "http", "method": "POST", "path": "/plan", "query_string": b"", "headers": headers}
        async with scripted_engine([{"title": "Long " * 99, "steps": []}], delay=0.05) as engine:
            await create_app(engine, KEYS)(scope, incoming.get, send)
            return engine.stats()

    assert asyncio.run(leave_early()).cancelled == 1
