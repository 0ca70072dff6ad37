"""Answers questions about pictures with SmolVLM, beside transformers and llama.cpp, in interleaved runs."""

import argparse
import base64
import io
import itertools
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

from benchmarks import drivers, interleaved
from benchmarks.peers import Peers, call
from headrace import Engine
from headrace.engine.devices.hardware import usable_cores

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture."
Answer = Callable[[list[bytes], int], int]  # takes JPEG files and a reply's length, and returns a prompt's length
_serial = itertools.count()


def photos(count: int) -> list[bytes]:
    """No two are alike, so that no cache helps."""
    files = []
    for _ in range(count):
        bands = [Image.effect_mandelbrot((160, 120), (-2, -1, 1, 1), 20 + next(_serial)) for _ in "RGB"]
        Image.merge("RGB", bands).resize((1024, 768)).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    return files


def chat(photo: bytes) -> list[dict[str, Any]]:
    url = "data:image/jpeg;base64," + base64.b64encode(photo).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def model_folder(peers: Peers, longest_edge: int) -> Path:
    folder = peers.work / f"smolvlm-256m-{longest_edge}"
    if not folder.exists():
        shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]), folder)
        settings = json.loads((folder / "preprocessor_config.json").read_text())
        (folder / "preprocessor_config.json").write_text(
            json.dumps(settings | {"size": {"longest_edge": longest_edge}})
        )
    return folder


@contextmanager
def headrace(folder: Path) -> Iterator[Answer]:
    def answer(files: list[bytes], tokens: int) -> int:
        options: dict[str, Any] = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "on_error": "raise"}
        return engine.generate_many(list(map(chat, files)), **options)[0].usage.prompt_tokens

    with Engine(folder, device="cpu", speculation="off", progress=False) as engine:
        yield answer


def in_transformers(folder: Path) -> Answer:
    """One padded batch, in bfloat16 where the CPU multiplies that quickly."""
    dtype = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = transformers.Idefics3Processor(images, transformers.AutoTokenizer.from_pretrained(folder), 64)
    text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"

    def features(pixels: torch.Tensor) -> torch.Tensor:
        """A tile at a time is quicker on a CPU than all of them at once."""
        tiles = (model.get_image_features(tile[None, None]).pooler_output for tile in pixels.flatten(0, 1))
        return torch.cat([rows.flatten(0, -2) for tile in tiles for rows in tile])

    @torch.inference_mode()
    def answer(files: list[bytes], tokens: int) -> int:
        opened = [[Image.open(io.BytesIO(each))] for each in files]
        inputs = processor(text=[text] * len(files), images=opened, add_special_tokens=False, return_tensors="pt")
        ids = inputs["input_ids"]
        embeddings = model.get_input_embeddings()(ids)
        embeddings[ids == model.config.image_token_id] = features(inputs["pixel_values"])
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(inputs_embeds=embeddings, attention_mask=inputs["attention_mask"], do_sample=False, **lengths)
        return int(ids.shape[1])

    return answer


@contextmanager
def llama(peers: Peers, folder: Path, kind: str) -> Iterator[Answer]:
    """The server encodes images with the same library as llama-mtmd-cli, and can batch the replies."""
    model, projector = (peers.work / f"{prefix}{folder.name}-{kind}.gguf" for prefix in ("", "mmproj-"))
    for path, flags in ((model, []), (projector, ["--mmproj"])):
        if not path.exists():
            converter = peers.llama_source() / "convert_hf_to_gguf.py"
            call(sys.executable, converter, folder, "--outtype", kind, "--outfile", path, *flags)
    options = f"-np 16 -c {16 * 1280} -t {usable_cores()} --cache-ram 0 --mmproj {projector}"
    with drivers.llama_server(str(peers.llama("llama-server")), str(model), options) as post:

        def ask(tokens: int, photo: bytes) -> int:
            body = {"messages": chat(photo), "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
            with post("/v1/chat/completions", body) as response:
                return int(json.load(response)["usage"]["prompt_tokens"])

        with ThreadPoolExecutor(16) as threads:
            yield lambda files, tokens: max(threads.map(partial(ask, tokens), files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest-edge", type=int, default=2048, help="what images are resized to (default: 2048)")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16], help="1 times only the first token")
    parser.add_argument("--repeats", type=int, default=interleaved.REPEATS)
    arguments, peers = parser.parse_args(), Peers()
    torch.set_num_threads(usable_cores())
    folder = model_folder(peers, arguments.longest_edge)
    with ExitStack() as running:
        ours = running.enter_context(headrace(folder))
        kinds = [running.enter_context(llama(peers, folder, kind)) for kind in ("f16", "bf16")]

        def timed(answer: Answer, requests: int, tokens: int) -> float:
            return interleaved.seconds(partial(answer, photos(requests), tokens))

        peers_by_name = {
            "transformers": in_transformers(folder),
            "llama.cpp": min(kinds, key=lambda answer: timed(answer, 1, 1)),
        }
        print(
            "Prompt tokens:", {name: each(photos(1), 1) for name, each in {"headrace": ours, **peers_by_name}.items()}
        )
        for requests in arguments.requests:
            tokens = 1 if requests == 1 else 64
            rounds = [
                [timed(each, requests, tokens) for each in (ours, *peers_by_name.values())]
                for _ in range(arguments.repeats)
            ]
            print(
                f"{requests} of {tokens} tokens: {interleaved.spread([own for own, *_ in rounds])} seconds", flush=True
            )
            for number, name in enumerate(peers_by_name, start=1):
                print(f"  over {name}: {interleaved.spread([each[number] / each[0] for each in rounds])}", flush=True)


if __name__ == "__main__":
    main()
