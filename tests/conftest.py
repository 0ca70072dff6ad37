import contextlib
import dataclasses
import functools
import gc
import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported

from headrace import AsyncEngine
from headrace.sdk.doctor.interpreter import batch_invariant_dot
from tests import checkpoints
from tests.models.hybrids import save_hybrid
from tests.models.vision import save_vision_model
from tests.thorough import is_thorough


@pytest.fixture(scope="module", autouse=True)
def imports_frozen():
    """Each engine collects garbage as it starts, which would go through all that the tests' oracles import."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's patches its language again for every call of a device function, and works out checks that it skips."""
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    builder, call, patched = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__, set()

    def call_patched(function, *arguments, **keywords):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **keywords)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call_patched
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def pytest_collection_modifyitems(items):
    for item in items:
        if is_thorough(item.nodeid):
            item.add_marker(pytest.mark.thorough)


def pytest_addoption(parser):
    parser.addoption("--guard-buffers", action="store_true", help="allocate with malloc, which a sanitizer can watch")


@pytest.fixture(autouse=True)
def guarded_buffers(request, monkeypatch):
    if request.config.getoption("--guard-buffers"):
        for module in ("headrace.kernels.backend", "headrace.kernels.native.backend"):
            monkeypatch.setattr(f"{module}.zeros", lambda shape, dtype, device: torch.zeros(shape, dtype=dtype))


@pytest.fixture
def dot_as_on_a_gpu():
    is_interpreted = not torch.cuda.is_available() and importlib.util.find_spec("triton")
    with batch_invariant_dot() if is_interpreted else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random two-layer Llama with a chat template."""
    return checkpoints.save_random("llama", tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A random Qwen3.5: two layers with states, and one with pages."""
    return save_hybrid("qwen3_5_text", tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    """A random Gemma 3: two layers with a window of 24, and one without."""
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
    sizes = {"sliding_window": 24, "head_dim": 16, "max_position_embeddings": 4096}
    return checkpoints.save_random("gemma3_text", tmp_path_factory.mktemp("windowed"), **layers, **sizes)


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the random multimodal checkpoint of a name in `vision.CASES`."""
    return functools.cache(lambda name: save_vision_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
async def engine(tiny):
    async with AsyncEngine(tiny, device="cpu") as started:
        yield started


@pytest.fixture
async def smol():
    async with AsyncEngine(checkpoints.SMOL) as started:
        yield started
