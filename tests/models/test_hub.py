"""A model that is whole in the cache starts quickly, whatever the hub answers or doesn't."""

import contextlib
import http.server
import json
import shutil
import socket
import struct
import threading
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

import headrace
from headrace import Engine, ModelError
from headrace.models.files import ModelFiles
from headrace.sdk.cli import main
from tests.checkpoints import save_random
from tests.models.gguf_files import CONVERTED, rewrite

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40
SMALL = {"threads": 1, "kv_cache_tokens": 256}


def status(code, **headers):
    def answer(request):
        request.send_response(code)
        for name, value in ({"Content_Length": 0} | headers).items():
            request.send_header(name.replace("_", "-"), value)
        request.end_headers()

    return answer


def reset(request):
    request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    request.connection.close()


def trickle(request):
    request.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
    while not request.server.ended.wait(0.1):
        request.wfile.write(b"a")


FAILURES = {
    **{str(code): status(code) for code in (400, 401, 403, 404, 407, 429, 500, 502, 503, 504)},
    "gated": status(401, X_Error_Code="GatedRepo"),
    "deleted": status(404, X_Error_Code="RepoNotFound"),
    "branch deleted": status(404, X_Error_Code="RevisionNotFound"),
    "disabled": status(403, X_Error_Message="Access to this resource is disabled."),
    "login page": status(200, Content_Type="text/html"),
    "wrong commit": status(200, X_Repo_Commit="../x", ETag='"e"'),
    "redirect to login": lambda request: (status(302, Location="/login") if "resolve" in request.path else status(200))(
        request
    ),
    "redirect loop": lambda request: status(307, Location=request.path)(request),
    "garbage": lambda request: request.wfile.write(b"\x00\xff not HTTP\r\n\r\n"),
    "hangs up": lambda request: None,
    "resets": reset,
    "hangs": lambda request: request.server.ended.wait(),
    "trickles": trickle,
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback. It serves `folder`, but gives `failure` for the files that `fails` picks."""
    state = SimpleNamespace(folder=None, commit=OLD, failure=None, fails=lambda name: True, honours_ranges=True)
    state.asked, state.sent, state.sleeps = [], 0, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if self.path.startswith("/api/agent"):  # the library's telemetry
                return status(404)(self)
            name = self.path.split("/", 5)[-1]
            state.asked.append(name)
            if state.failure and state.fails(name):
                with contextlib.suppress(OSError):
                    return state.failure(self)
            elif "/tree/" in self.path:
                names = [each.relative_to(state.folder).as_posix() for each in state.folder.rglob("*.*")]
                self.serve(
                    "", json.dumps([{"type": "file", "path": at, "size": 1, "oid": ""} for at in names]).encode()
                )
            elif not (state.folder / name).is_file():
                return status(404, X_Error_Code="EntryNotFound", X_Repo_Commit=state.commit)(self)
            else:
                self.serve(name, (state.folder / name).read_bytes())

        def serve(self, name, data):
            if is_partial := state.honours_ranges and "Range" in self.headers:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                data = data[first : last + 1]
            tag = f'"{state.commit}{name.encode().hex()}"'
            status(206 if is_partial else 200, X_Repo_Commit=state.commit, ETag=tag, Content_Length=len(data))(self)
            if self.command == "GET":
                state.sent += len(data)
                with contextlib.suppress(OSError):
                    self.wfile.write(data)

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    def cache(folder, *left_out):
        """Fills the cache as `hf download` does, which notes nothing of the files that a repository lacks."""
        repository = tmp_path / "hub/models--owner--model"
        shutil.copytree(folder, repository / "snapshots" / OLD, ignore=shutil.ignore_patterns(*left_out))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(OLD)
        state.folder = folder

    state.cache = cache
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ended, endpoint = threading.Event(), f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}"}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (settings | {"HF_HUB_ETAG_TIMEOUT": 60}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "60")
        monkeypatch.setenv("NO_PROXY", "*")
        clock = SimpleNamespace(sleep=state.sleeps.append, time=time.time, monotonic=time.monotonic)
        monkeypatch.setattr("huggingface_hub.utils._http.time", clock)  # the waits between the library's retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.ended.set()
        server.shutdown()


@pytest.mark.parametrize("answered", [0, 1])
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failing_hub_is_asked_once_about_a_cached_model(hub, tiny, monkeypatch, caplog, failure, answered):
    hub.cache(tiny)
    hub.failure, hub.fails = FAILURES[failure], lambda name: len(hub.asked) > answered
    if failure in ("hangs", "trickles"):
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.5)
    files = ModelFiles(NAME)
    assert files.json("config.json") == json.loads((tiny / "config.json").read_text())
    assert not any(map(files.find, ("adapter_config.json", "modules.json", "hf_quant_config.json")))
    assert files.require("model.safetensors").parent.name == files.revision == OLD and not hub.sleeps
    if failure != "404":  # that is how a mirror says that a file is absent
        assert len(set(hub.asked) - {"login"}) <= answered + 1 and caplog.text.count("in the cache") == 1


@pytest.mark.parametrize("kind", ["our kernels", "transformers", "gguf", "tokenizer"])
def test_an_engine_starts_from_the_cache_with_one_request(hub, tiny, tmp_path, kind):
    model, options = NAME, {"gguf_file": "llama3.gguf"} if kind == "gguf" else {}
    if kind == "tokenizer":
        model, options = tiny, {"tokenizer": NAME}
        hub.cache(tiny, "*.safetensors")
    else:
        hub.cache(
            save_random("gpt_neox", tmp_path / "other") if kind == "transformers" else CONVERTED if options else tiny
        )
    hub.failure = FAILURES["503"]
    with Engine(model, **SMALL, **options) as engine:
        assert engine.generate("The", max_tokens=1).token_ids
        assert (engine.plan.backend == "transformers") == (kind == "transformers")
    assert len(hub.asked) == 1 and not hub.sleeps


@pytest.mark.parametrize("failure", [name for name in FAILURES if name not in ("404", "hangs", "trickles")])
def test_a_failure_is_not_taken_for_a_missing_file_while_the_cache_lacks_the_weights(hub, tiny, failure):
    hub.cache(tiny, "*.safetensors", "generation_config.json")
    hub.failure, hub.fails = FAILURES[failure], lambda name: name != "config.json"
    files = ModelFiles(NAME)
    assert files.json("config.json")
    with pytest.raises(ModelError, match=NAME):
        files.find("generation_config.json")


def test_a_copy_that_lacks_a_shard_is_not_whole(hub, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "sharded")
    (tmp_path / "sharded/model.safetensors").rename(tmp_path / "sharded/model-00001-of-00002.safetensors")
    hub.cache(tmp_path / "sharded", "generation_config.json")
    hub.failure = FAILURES["503"]
    with pytest.raises(ModelError, match="answered 503"):
        ModelFiles(NAME).find("generation_config.json")


def test_the_weights_are_downloaded_last_and_then_need_one_request(hub, tiny):
    hub.folder, hub.failure, hub.fails = tiny, FAILURES["503"], lambda name: name == "generation_config.json"
    with pytest.raises(ModelError, match="answered 503"), Engine(NAME, **SMALL):
        pass
    assert "model.safetensors" not in hub.asked
    hub.failure = None
    for _ in range(2):
        hub.asked.clear()
        with Engine(NAME, **SMALL):
            pass
    assert hub.asked == ["config.json"]


def test_a_hub_that_works_supplies_a_missing_file_and_a_later_commit(hub, tiny):
    hub.cache(tiny, "generation_config.json")
    assert ModelFiles(NAME).require("generation_config.json").parent.name == OLD
    hub.commit = NEW
    assert ModelFiles(NAME).require("config.json").parent.name == NEW
    assert ModelFiles(NAME, OLD).require("config.json").parent.name == OLD


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_gguf_file_is_planned_from_its_header_and_downloaded_to_start(hub, tmp_path, honours_ranges):
    hub.folder, hub.honours_ranges = tmp_path, honours_ranges
    local = rewrite("llama3", tmp_path / "m.gguf")
    with local.open("ab") as file:
        file.write(bytes(8 * 2**20))
    planned = headrace.plan(NAME, gguf_file="m.gguf", **SMALL)
    assert planned.weights_bytes == headrace.plan(local, **SMALL).weights_bytes
    assert not list(tmp_path.glob("hub/**/*.gguf")) and (hub.sent < 2 * 2**20 or not honours_ranges)
    with Engine(local, **SMALL) as engine:
        expected = engine.generate("The dog", max_tokens=4, temperature=0, logprobs=True).logprobs
    for hub.failure in (None, FAILURES["503"]):
        with Engine(NAME, gguf_file="m.gguf", **SMALL) as engine:
            assert engine.generate("The dog", max_tokens=4, temperature=0, logprobs=True).logprobs == expected
    with pytest.raises(ModelError, match=r"other\.gguf.*503"):
        headrace.plan(NAME, gguf_file="other.gguf")


def cached_files(tmp_path):
    return sorted(path.name for path in tmp_path.glob("hub/*/snapshots/**/*.*"))


def test_a_type_after_a_colon_names_a_gguf_file(hub, tmp_path):
    hub.folder = tmp_path / "repository"
    (hub.folder / "large").mkdir(parents=True)
    local = rewrite("llama3", hub.folder / "large/m.Q4_K_M.gguf")
    for other in ("m-IQ4_K_M.gguf", "mmproj-Q4_K_M.gguf", "m-Q4_K.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf"):
        (hub.folder / other).write_text("not to be read")
    with pytest.raises(ModelError, match=r"no GGUF file of the type Q2_K.*m-Q4_K\.gguf"):
        headrace.plan(f"{NAME}:Q2_K")
    with pytest.raises(ModelError, match=r"several Q8_0 files.*a-Q8_0\.gguf, b-Q8_0\.gguf"):
        headrace.plan(f"{NAME}:Q8_0")
    answers = []
    for model, hub.failure in ((local, None), (f"{NAME}:q4_k_m", None), (f"{NAME}:Q4_K_M", FAILURES["503"])):
        with Engine(model, **SMALL) as engine:
            answers.append(engine.generate("The dog", max_tokens=4, temperature=0, logprobs=True).logprobs)
    assert answers[0] and answers == answers[:1] * 3 and cached_files(tmp_path) == [local.name]


@pytest.mark.parametrize("kind", ["our kernels", "transformers", "gguf"])
def test_pull_downloads_just_what_an_offline_start_needs(hub, tiny, tmp_path, monkeypatch, kind):
    folder, model = tmp_path / "repository", NAME + ":Q8_0" * (kind == "gguf")
    hub.folder = save_random("gpt_neox", folder) if kind == "transformers" else shutil.copytree(tiny, folder)
    rewrite("llama3", folder / "m-Q8_0.gguf")
    for unused in ("pytorch_model.bin", "model.onnx", "README.md"):
        (folder / unused).write_text("not to be read")
    main(["pull", model, "--memory-limit", "1MiB"])
    wanted = ["m-Q8_0.gguf"] if kind == "gguf" else ["model.safetensors"]
    assert [name for name in cached_files(tmp_path) if not name.endswith((".json", ".jinja"))] == wanted
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    with Engine(model, **SMALL) as engine:
        assert engine.generate("The", max_tokens=1).token_ids and not hub.asked
