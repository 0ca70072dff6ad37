"""Runs workloads on a peer, in the peer's own environment, so it imports nothing of headrace.

Usage: drivers.py PEER SETTINGS, with a workload a line on standard input, and a report a line on standard output.
"""

import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

# submit(key, prompt, tokens wanted, whether to stream), and poll(), which gives some keys' new tokens.
Peer = tuple[Callable[[int, list[int], int, bool], None], Callable[[], list[tuple[int, list[int]]]]]


@contextmanager
def llama_server(server: str, model: str, options: str) -> Iterator[Callable[[str, Any], Any]]:
    """Gives a function that posts JSON to a path, and returns the response."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options += f" --host 127.0.0.1 --port {port} --threads-http 80"
    process = subprocess.Popen(
        [server, "-m", model, *options.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    url, fetch = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    try:
        while process.poll() is None:
            with suppress(OSError), fetch(f"{url}/health"):
                break
            time.sleep(0.2)
        yield lambda path, body: fetch(url + path, json.dumps(body).encode())
    finally:
        process.kill()


@contextmanager
def llama(server: str, model: str, options: str, asked: dict[str, Any]) -> Iterator[Peer]:
    events = queue.SimpleQueue[Any]()

    def request(key: int, prompt: list[int], count: int, stream: bool) -> None:
        body = {"prompt": prompt, "n_predict": count, "stream": stream, "temperature": 0, "samplers": ["top_k"]}
        body |= {"top_k": 1, "ignore_eos": True, "cache_prompt": True, "return_tokens": True, **asked}
        try:
            # Streaming takes CPU from the server, so it is asked for only where gaps are measured.
            with post("/completion", body) as response:
                for line in filter(bytes.strip, response):
                    reply = json.loads(line.removeprefix(b"data: "))
                    tokens = reply.get("tokens", [])  # ik_llama.cpp only counts them
                    assert not reply["stop"] or reply["tokens_predicted"] == body["n_predict"], reply
                    # A stream leaves out tokens that end in the middle of a character.
                    events.put((key, tokens + prompt[-1:] * (count - len(tokens)) * reply["stop"]))
                    count -= len(tokens)
        except urllib.error.HTTPError as error:
            events.put(RuntimeError(f"{error}: {error.read()!r}"))
        except Exception as error:
            events.put(error)

    def poll() -> list[tuple[int, list[int]]]:
        if isinstance(event := events.get(), Exception):
            raise event
        return [event]

    with llama_server(server, model, f"{options} -c {32 * 2304}") as post:
        yield lambda *arguments: threading.Thread(target=request, args=arguments, daemon=True).start(), poll


@contextmanager
def openvino(model: str, threads: int, step_tokens: int = 256) -> Iterator[Peer]:
    import numpy
    import openvino_genai as genai
    from openvino import Tensor

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = 2, True, step_tokens
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})
    handles, serial = {}, iter(range(2**31))

    def submit(key: int, prompt: list[int], count: int, stream: bool) -> None:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, do_sample=False)
        handles[key] = pipeline.add_request(next(serial), Tensor(numpy.array([prompt], dtype=numpy.int64)), config)

    def poll() -> list[tuple[int, list[int]]]:
        pipeline.step()
        ready = [(key, handle.read()) for key, handle in handles.items() if handle.can_read()]
        return [(key, output.generated_ids) for key, outputs in ready for output in outputs.values()]

    yield submit, poll


@contextmanager
def transformers(model: str, dtype: str, device: str) -> Iterator[Peer]:
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    sizes = {"num_blocks": 1024, "page_size": 32, "max_batch_tokens": 256} if device == "cpu" else {}
    greedy, keys = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0), {}
    with loaded.continuous_batching_context_manager(
        generation_config=greedy, continuous_batching_config=ContinuousBatchingConfig(**sizes)
    ) as manager:

        def submit(key: int, prompt: list[int], count: int, stream: bool) -> None:
            keys[manager.add_request(prompt, max_new_tokens=count, eos_token_id=-1)] = key

        def poll() -> list[tuple[int, list[int]]]:
            result = manager.get_result(timeout=1)
            if (result and result.error) or not manager.is_running():
                raise RuntimeError(result and result.error)
            return [(keys[result.request_id], result.generated_tokens)] if result else []

        yield submit, poll


@contextmanager
def vllm(model: str, context: int, cache_bytes: int) -> Iterator[Peer]:
    from vllm import LLM, SamplingParams

    # With a cache size given, the share only has to be free when it starts.
    memory = {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": 0.1}
    engine = LLM(model, max_model_len=context, max_num_seqs=256, skip_tokenizer_init=True, **memory).llm_engine
    serial = iter(range(2**31))

    def submit(key: int, prompt: list[int], count: int, stream: bool) -> None:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        engine.add_request(f"{key}:{next(serial)}", {"prompt_token_ids": prompt}, params)

    def poll() -> list[tuple[int, list[int]]]:
        finished = (each for each in engine.step() if each.finished)
        return [(int(each.request_id.split(":")[0]), list(each.outputs[0].token_ids)) for each in finished]

    yield submit, poll


def run(peer: Peer, conversations: list[list[tuple[list[int], int]]], stream: bool) -> dict[str, Any]:
    submit, poll = peer
    histories: dict[int, list[int]] = {key: [] for key in range(len(conversations))}
    wanted: dict[int, int] = {}
    times: dict[int, list[float]] = {}
    gaps: list[float] = []

    def next_turn(key: int) -> None:
        for tokens, count in conversations[key][:1]:
            del conversations[key][0]
            histories[key] += tokens
            wanted[key], times[key] = count, []
            submit(key, list(histories[key]), count, stream)

    started = time.perf_counter()
    for key in histories:
        next_turn(key)
    while wanted:
        for key, tokens in poll():
            if tokens:
                histories[key] += tokens
                times[key].append(time.perf_counter())
                wanted[key] -= len(tokens)
                assert wanted[key] >= 0, "the peer wrote more than it was asked for"
                if not wanted[key]:
                    del wanted[key]
                    gaps += (later - earlier for earlier, later in pairwise(times[key]))
                    next_turn(key)
    return {"seconds": time.perf_counter() - started, "gaps": gaps}


def main() -> None:
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # peers print what they like
    open_peer = {"llama": llama, "openvino": openvino, "transformers": transformers, "vllm": vllm}[sys.argv[1]]
    with open_peer(**json.loads(sys.argv[2])) as peer:
        for line in sys.stdin:
            print(json.dumps(run(peer, *json.loads(line))), file=reports, flush=True)


if __name__ == "__main__":
    main()
