"""These tests cover whom the ASGI app answers, and what bodies may cost it. None opens a socket."""

import asyncio
import json
import random
import socket
import threading
from unittest import mock

import fastapi
import httpx2
import pytest
from starlette.testclient import TestClient

import headrace
from headrace import EngineOverloaded, InvalidConfig
from headrace.sdk.cli import main
from headrace.sdk.http import asgi, router
from headrace.sdk.http.body_budget import BodyBudget
from headrace.sdk.protocols import bodies
from headrace.sdk.session import Session
from headrace.sizes import MiB
from tests.support import paused, until

USUAL = {"prompt": "a", "max_tokens": 1}


def client_of(app):
    return httpx2.AsyncClient(base_url="http://127.0.0.1:8000", transport=httpx2.ASGITransport(app))


async def outcome(app, path="/v1/models", **headers):
    response = await client_of(app).get(path, headers=headers)
    return response.status_code if response.is_success else response.json()["error"]["code"]


async def test_without_a_key_only_the_servers_own_names_are_answered(engine):
    app = headrace.asgi_app(engine)
    own = ["localhost", "LocalHost.:80", "a.localhost:1", "10.0.0.7:8000", "[::1]:8000", "host.docker.internal:8000"]
    for host in [*own, socket.gethostname()]:
        assert await outcome(app, host=host) == await outcome(app, host=host, origin=f"http://{host.lower()}") == 200
    foreign = ["page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "xlocalhost", "llm:8000"]
    for host in [*foreign, "localhost:1@page.example", "[page.example]", "page.example/.localhost", "[a].localhost"]:
        for path in ("/v1/models", "/metrics", "/nowhere"):
            assert await outcome(app, path, host=host, origin=f"http://{host}") == "host_not_allowed", host
        assert await outcome(app, "/health", host=host) == 200
        assert await outcome(headrace.asgi_app(engine, api_key="k"), host=host, authorization="Bearer k") == 200


async def test_without_a_key_a_page_from_another_origin_runs_nothing(engine):
    client = client_of(headrace.asgi_app(engine))
    for origin in ("https://page.example", "null", "", "http://127.0.0.1:3000", "http://127.0.0.1:8000.page.example"):
        response = await client.post("/v1/completions", json=USUAL, headers={"origin": origin})
        assert response.status_code == 403 and "--allowed-origin" in response.json()["error"]["message"]
    assert engine.stats().prompt_tokens == 0


async def test_more_hosts_and_origins_can_be_named(engine):
    origins = ["https://Chat.example:443/", "http://localhost:3000"]
    app = fastapi.FastAPI()
    app.mount("/", headrace.asgi_app(engine, allowed_hosts=["LLM", "*.corp.example"], allowed_origins=origins))
    assert await outcome(app, host="llm:8000") == 200
    assert await outcome(app, host="a.corp.example", origin="https://a.corp.example") == 200
    assert await outcome(app, host="a.corp.example", origin="https://b.corp.example") == "origin_not_allowed"
    assert await outcome(app, host="a.corp.example:443", origin="https://a.corp.example") == 200
    assert await outcome(app, host="a.corp.example:443", origin="http://a.corp.example") == "origin_not_allowed"
    assert await outcome(app, host="xcorp.example") == "host_not_allowed"
    headers = {"origin": "https://chat.example"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "content-type"}
    preflight = await client_of(app).options("/v1/completions", headers=headers | asking)
    for response in (preflight, await client_of(app).post("/v1/completions", json=USUAL, headers=headers)):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, headers["origin"])
    assert await outcome(headrace.asgi_app(engine, allowed_hosts=["*"]), host="any.example") == 200


@pytest.mark.parametrize(
    "options",
    [{"allowed_hosts": "llm"}, {"allowed_hosts": ["llm:8000"]}, {"allowed_origins": ["localhost:3000"]}],
    ids=str,
)
def test_a_host_or_origin_that_could_never_match_is_refused(options):
    with pytest.raises(InvalidConfig, match=next(iter(options))):
        headrace.asgi_app(headrace.AsyncEngine("a/b"), **options)


def test_a_test_client_needs_no_setting():
    assert TestClient(headrace.asgi_app(headrace.AsyncEngine("a/b"))).get("/v1/models").status_code == 200


def test_serve_passes_on_its_hosts_and_origins():
    flags = ["--host", "llm.example", "--allowed-host", "llm", "--allowed-origin", "http://localhost:3000"]
    with mock.patch("headrace.sdk.cli.serve.asgi_app", side_effect=InvalidConfig) as made, pytest.raises(SystemExit):
        main(["serve", "a/b", *flags])
    assert made.call_args.kwargs["allowed_hosts"] == ["llm", "llm.example"]
    assert made.call_args.kwargs["allowed_origins"] == ["http://localhost:3000"]


@pytest.mark.parametrize("state", ["new", "starting", "running", "sleeping", "draining", "closed", "failed"])
async def test_only_a_running_engine_is_healthy(state):
    with mock.patch.object(Session, "state", state):
        response = await client_of(headrace.asgi_app(headrace.AsyncEngine("a/b"))).get("/health")
    assert (response.status_code, response.json()) == (200 if state == "running" else 503, {"status": state})


def test_bodies_never_hold_more_than_the_budget_and_give_all_of_it_back():
    generator, budget, open_bodies, refusals = random.Random(0), BodyBudget(8 * MiB), {}, 0
    for _ in range(3000):
        if (key := generator.randrange(24)) not in open_bodies:
            open_bodies[key] = (context := budget.body()), context.__enter__()
        context, body = open_bodies[key]
        try:
            budget.append(body, bytes(generator.randrange(MiB // 2)), is_last=generator.random() < 0.2)
            ends = generator.random() < 0.2
        except EngineOverloaded:
            refusals, ends = refusals + 1, True
        assert sum(len(each.content) for _, each in open_bodies.values()) <= 8 * MiB
        if ends:
            open_bodies.pop(key)[0].__exit__(None, None, None)
    for context, _ in open_bodies.values():
        context.__exit__(None, None, None)
    with budget.body() as body:
        budget.append(body, bytes(6 * MiB), is_last=True)
    assert refusals > 100


@pytest.fixture
def small_budget(engine, monkeypatch):
    monkeypatch.setattr(asgi, "MAX_BYTES_OF_ALL_BODIES", 8 * MiB)
    return client_of(headrace.asgi_app(engine))


def padded(size):
    return json.dumps(USUAL).encode().ljust(size)


async def test_stalled_senders_make_way_for_one_that_sends(small_budget):
    go, stalled = asyncio.Event(), []

    async def slowly():
        yield padded(MiB - 1024)
        stalled.append(True)
        await go.wait()
        yield b" "

    slow = [asyncio.ensure_future(small_budget.post("/v1/completions", content=slowly())) for _ in range(8)]
    await until(lambda: len(stalled) == 8)
    assert (await small_budget.post("/v1/completions", content=padded(3 * MiB))).status_code == 200
    go.set()
    assert [(await each).status_code for each in slow] == [429] * 5 + [200] * 3


async def test_waiting_requests_count_and_large_ones_leave_room_for_small_ones(engine, small_budget):
    def post(content):
        return asyncio.ensure_future(small_budget.post("/v1/completions", content=content))

    with paused(engine):
        large = [post(padded(3 * MiB - 1024)) for _ in range(2)]
        await until(lambda: engine.stats().waiting + engine.stats().running == 2)
        many_values = json.dumps(USUAL | {"user": [0] * 50_000})  # few bytes, but much memory once parsed
        for content in (padded(2 * MiB), many_values):
            assert (await post(content)).status_code == 429
        small = post(padded(MiB // 2))
        await until(lambda: len(engine.session._service.requests.open) == 3)
    assert [(await each).status_code for each in (*large, small)] == [200] * 3
    assert (await post(many_values)).status_code == 200


def test_values_are_counted_outside_strings_wherever_a_slice_ends(monkeypatch):
    generator = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(bodies, "_SLICE_BYTES", generator.randint(1, 9))
        texts = ["".join(generator.choices('\\\\"",[{a', k=generator.randrange(9))) for _ in range(5)]
        awkward, plain = ({each[0]: [1, {each[1]: each[2:]}]} for each in (texts, ["a"] * 5))
        assert bodies.parsed_size(json.dumps(awkward).encode()) == bodies.parsed_size(json.dumps(plain).encode()) > 0


@pytest.mark.parametrize(
    ("value", "count"), [(b"[]", bodies.MAX_CONTAINERS), (b'""', bodies.MAX_STRINGS), (b"0", bodies.MAX_VALUES)]
)
async def test_a_body_of_too_many_values_is_refused_unparsed(engine, value, count):
    content = b'{"prompt": "a", "user": [' + b",".join([value] * count) + b"]}"
    with mock.patch.object(router, "parse_json") as parse:
        response = await client_of(headrace.asgi_app(engine)).post("/v1/completions", content=content)
    assert (response.status_code, response.json()["error"]["code"], parse.called) == (413, "request_too_large", False)


async def test_a_large_body_is_read_off_the_event_loop_and_its_choices_share_one_prompt(engine):
    threads = []

    def parse(raw):
        threads.append(threading.current_thread())
        return bodies.parse_json(raw)

    with (
        mock.patch.object(router, "parse_json", parse),
        mock.patch.object(Session, "submit", autospec=True, side_effect=Session.submit) as submit,
    ):
        body = {"prompt": [5] * 20_000, "n": 16, "seed": 1}
        response = await client_of(headrace.asgi_app(engine)).post("/v1/completions", json=body)
    tasks = [call.args[1].task for call in submit.call_args_list]
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert len(threads) == 1 and threads[0] is not threading.current_thread()
    assert (len({id(task.prompt) for task in tasks}), len({task.params.seed for task in tasks})) == (1, 16)


async def test_a_value_too_deep_to_repeat_in_a_response_is_refused(engine):
    client = client_of(headrace.asgi_app(engine))
    for depth in range(700, 1000, 7):
        content = '{"input": "a", "max_output_tokens": 0, "metadata": %s}' % ("[" * depth + "]" * depth)
        assert (await client.post("/v1/responses", content=content)).status_code == 400
