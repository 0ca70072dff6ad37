"""No file of a checkpoint is ignored without a word."""

import http.server
import json
import os
import threading

import pytest

import headrace
from headrace import ModelError
from tests.checkpoints import variant
from tests.support import run_python

COMMIT = "a" * 40


@pytest.mark.parametrize(("status", "outcome"), [(404, "started"), (503, "answered 503"), (429, "answered 429")])
def test_a_hub_that_fails_is_not_taken_to_lack_the_file(tiny, tmp_path, status, outcome):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = tiny / self.path.rpartition("/")[2]
            served = path.is_file() and path.name != "generation_config.json"
            failure = status if path.is_file() else 404
            self.send_response(200 if served else failure)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{path.name.encode().hex()}"')
            self.send_header("Content-Length", path.stat().st_size if served else 0)
            self.end_headers()
            if served and self.command == "GET":
                self.wfile.write(path.read_bytes())

        do_GET = do_HEAD

    script = """
        import time, headrace
        time.sleep = lambda seconds: None  # between the hub library's retries
        try:
            with headrace.Engine("owner/model"):
                print("started")
        except headrace.ModelError as error:
            print(error)
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        result = run_python(script, env=os.environ | hub | {"HF_HUB_CACHE": str(tmp_path / "hub")})
        server.shutdown()
    assert outcome in result.stdout, result.stdout + result.stderr


def test_an_adapter_never_runs_as_its_base_model(tiny, tmp_path):
    (variant(tiny, tmp_path) / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    assert "no adapter's weights" in headrace.plan(tmp_path).notes[0]
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(ModelError, match="adapter_model"):
        headrace.plan(tmp_path)


def test_yarn_stretches_the_context_that_the_config_leaves_short(tiny, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    assert headrace.plan(variant(tiny, tmp_path, rope_parameters=..., rope_scaling=yarn)).max_context == 32768
