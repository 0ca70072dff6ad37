"""One app serves several models to several tenants."""

import asyncio
import json
import logging
import re
import signal
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

import headrace
from headrace import AsyncEngine, InvalidConfig
from headrace.testing import scripted_engine
from tests.models.encoders import save_pooled
from tests.sdk.test_http import CHAT, http, in_process, serving
from tests.support import until

KEYS = {"ada": "key-1", "bo": "key-2"}


def bearer(tenant):
    return {"authorization": f"Bearer {KEYS[tenant]}"}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_pooled("bert", tmp_path_factory.mktemp("embedder"))


async def test_the_model_field_chooses_the_engine(tiny, embedder):
    engines = {"chat": AsyncEngine(tiny, device="cpu"), "vectors": AsyncEngine(embedder, device="cpu")}
    async with serving(headrace.asgi_app(engines)) as url, http(url) as client:
        ask = {"messages": CHAT, "temperature": 0, "max_tokens": 5}
        chat = (await client.post("/v1/chat/completions", json=ask | {"model": "chat"})).json()
        assert (
            chat["choices"][0]["message"]["content"]
            == (await engines["chat"].generate(CHAT, temperature=0, max_tokens=5)).text
        )
        vectors = (await client.post("/v1/embeddings", json={"model": "vectors", "input": "Hi"})).json()
        assert vectors["data"][0]["embedding"] == pytest.approx(list(await engines["vectors"].embed("Hi")))
        assert (chat["model"], vectors["model"]) == ("chat", "vectors")
        assert [each["id"] for each in (await client.get("/v1/models")).json()["data"]] == list(engines)
        for model, status in ((None, 400), ("other", 404), (["chat"], 404), ("vectors", 400)):
            response = await client.post("/v1/chat/completions", json=ask | {"model": model})
            assert response.status_code == status, response.text
        families = list(text_string_to_metric_families((await client.get("/metrics")).text))
        assert len({each.name for each in families}) == len(families)
        assert len({sample.labels["model"] for each in families for sample in each.samples}) == 2
        await engines["vectors"].aclose()
        assert (await client.get("/health")).status_code == 503
        assert (await client.post("/v1/chat/completions", json=ask | {"model": "chat"})).status_code == 200
    assert engines["chat"].state == "closed"


async def test_each_key_is_a_tenant_whatever_its_requests_say(engine):
    ask = {"prompt": "A secret that fills more than a page. " * 4, "max_tokens": 1}
    async with serving(headrace.asgi_app(engine, api_key=KEYS)) as url, http(url) as client:

        async def cached(owner, **more):
            response = await client.post("/v1/completions", json=ask | more, headers=bearer(owner))
            return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert await cached("ada") == 0 and await cached("bo", tenant="ada") == 0
        assert await cached("ada") == await cached("bo") > 100
        ahead = await client.post("/v1/completions", json=ask | {"priority": -1}, headers=bearer("bo"))
        assert ahead.status_code == 400 and "priority" in ahead.text
        assert (await client.post("/v1/completions", json=ask)).status_code == 401
    assert (await engine.generate(ask["prompt"], max_tokens=1, tenant="ada")).usage.cached_tokens > 100


@pytest.mark.parametrize("keys", [{}, {"ada": ""}, {"ada": "k", "bo": "k"}, {"": "k"}, {None: "k"}, {"ada": 1}])
def test_keys_that_could_not_tell_tenants_apart_are_refused(keys):
    with pytest.raises(InvalidConfig, match="api_key"):
        headrace.asgi_app(scripted_engine([]), api_key=keys)


async def test_each_request_is_one_line_of_the_log_without_its_text(caplog):
    caplog.set_level(logging.INFO, "headrace.http")
    engine = scripted_engine(lambda request: "Private")
    async with engine, serving(headrace.asgi_app(engine, api_key=KEYS)) as url, http(url) as client:
        for stream in (False, True):
            await client.post("/v1/chat/completions", json={"messages": CHAT, "stream": stream}, headers=bearer("bo"))
        await client.get("/health")
        await client.get("/v1/forged%0D%1B", headers=bearer("ada"))
    whole, streamed, lost = (each.message for each in caplog.records if each.name == "headrace.http")
    counts = r"prompt_tokens=\d+ (cached_tokens=\d+ )?completion_tokens=\d+ seconds=[\d.]+"
    for line in (whole, streamed):
        assert re.fullmatch(rf"POST '/v1/chat/completions' status=200 tenant='bo' model='scripted' {counts}", line)
    assert lost.isprintable() and "status=404 tenant='ada'" in lost


async def test_the_log_tells_of_a_client_that_left_a_stream(caplog):
    caplog.set_level(logging.INFO, "headrace.http")
    engine = scripted_engine(["word " * 999], delay=0.05)
    async with engine, serving(headrace.asgi_app(engine)) as url, http(url) as client:
        async with client.stream("POST", "/v1/chat/completions", json={"messages": CHAT, "stream": True}) as response:
            assert response.status_code == 200
        await until(lambda: "status=" in caplog.text)
    assert "status=disconnected" in caplog.text


async def test_tokenize_and_detokenize_agree_with_transformers(engine, tiny):
    oracle, text = AutoTokenizer.from_pretrained(tiny), "Grüße, 世界"
    async with in_process(engine) as client:

        async def post(path, **body):
            return (await client.post(path, json=body)).json()

        ids = oracle.encode(text)
        found = await post("/tokenize", prompt=text, return_token_strs=True)
        assert found == {
            "count": len(ids), "max_model_len": 8192, "tokens": ids, "token_strs": oracle.convert_ids_to_tokens(ids),
        }  # fmt: skip
        bare = (await post("/tokenize", prompt=text, add_special_tokens=False))["tokens"]
        assert bare == oracle.encode(text, add_special_tokens=False)
        assert await post("/detokenize", tokens=bare) == {"prompt": text}
        chat = oracle.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]
        assert (await post("/tokenize", messages=CHAT))["tokens"] == chat
        assert (await post("/tokenize", prompt="x" * 9000))["count"] >= 9000
        assert (await post("/tokenize", prompt="", add_special_tokens=False))["count"] == 0
        for path, body in (("/tokenize", {}), ("/detokenize", {"tokens": [10**9]}), ("/detokenize", {"tokens": [-1]})):
            assert (await client.post(path, json=body)).status_code == 400


async def test_the_command_serves_named_models_to_tenants_and_logs(tiny, embedder, tmp_path):
    (keys := tmp_path / "keys.json").write_text(json.dumps(KEYS))
    words = ["serve", f"chat={tiny}", f"vectors={embedder}", "--port", "0", "--api-keys", keys, "--max-context", "4096"]
    with subprocess.Popen([sys.executable, "-m", "headrace", *words], stderr=subprocess.PIPE, text=True) as server:
        try:
            line = await asyncio.to_thread(next, (each for each in server.stderr if "Serving at" in each), "")
            async with http(line.split()[-1], headers=bearer("ada")) as client:
                chat = await client.post("/messages", json={"model": "chat", "messages": CHAT, "max_tokens": 2})
                vectors = await client.post("/embeddings", json={"model": "vectors", "input": "Hi"})
        finally:
            server.send_signal(signal.SIGTERM)
        log = server.stderr.read()
    assert (chat.status_code, vectors.status_code, server.returncode) == (200, 200, 0)
    assert re.findall("tenant='ada' model='(.*)'", log) == ["chat", "vectors"]
