"""Tensor parallelism. The engine's process is rank 0, and each other rank is a worker that mirrors its steps."""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, distributed

from ...errors import HeadraceError, caused_by, describe, is_out_of_memory
from ...kernels.backend import BackendSpec, Packed
from ...kernels.step import Limits, Sampled
from ...kernels.storage import CacheLayout
from ...models.builder import Shard
from ...models.lora import Lora
from ...models.source import ModelSource
from ..scheduling.sequence import Work
from .backends import Choice, recorder
from .runner import Handle, Runner, Tensors, runs_ahead

_COLLECTIVE_TIMEOUT = timedelta(minutes=5)
_WORKER = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import serve; serve()"


@dataclass
class _Assignment:
    address: tuple[str, str | None, bool, str | None]
    choice: Choice
    shard: Shard
    limits: Limits
    layout: CacheLayout
    excess_bytes: int
    swap_dir: Path | None
    rendezvous: str


@dataclass
class _Command:
    """A call that every rank's runner makes between steps."""

    method: str
    arguments: tuple[Any, ...]

    def run(self, runner: Runner) -> tuple[bool, str] | str:
        """Returns "" on success, or else whether memory ran out and the error's description."""
        try:
            getattr(runner, self.method)(*self.arguments)
        except Exception as error:
            return is_out_of_memory(error), describe(error)
        return ""


class _Group:
    """A process group of our own: `init_process_group` is global, and replaces `sys.excepthook`."""

    def __init__(self) -> None:
        self._group: Any = None

    def join(self, rendezvous: str, shard: Shard, device: torch.device) -> None:
        """Blocks until every rank has joined. Ranks join after loading, so that none waits for one that failed."""
        backends: Any = distributed
        store = backends.FileStore(os.path.join(rendezvous, "store"), shard.ranks)
        store.set_timeout(_COLLECTIVE_TIMEOUT)
        if device.type == "cpu":
            options = backends.ProcessGroupGloo._Options()
            options._devices = [backends.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = _COLLECTIVE_TIMEOUT
            options._threads = 1
            self._group = backends.ProcessGroupGloo(store, shard.rank, shard.ranks, options)
        else:
            kind = backends.ProcessGroupNCCL if device.type == "cuda" else backends.ProcessGroupXCCL
            self._group = kind(store, shard.rank, shard.ranks)

    def sum(self, rows: Tensor) -> None:
        """All-gathers and adds in rank order. An all-reduce's order depends on the batch size."""
        parts = rows.new_empty((self._group.size(), *rows.shape))
        self._group.allgather([list(parts)], [rows]).wait()
        torch.add(parts[0], parts[1], out=rows)
        for part in parts[2:]:
            rows += part

    def abort(self) -> None:
        with contextlib.suppress(Exception):
            self._group.abort()

    def leave(self) -> None:
        self._group = None


def _send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _relay(pipe: IO[bytes], messages: "queue.SimpleQueue[Any]") -> None:
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))


class ShardedRunner(Runner):
    """Runs rank 0. Each worker answers once when it has loaded, and once for each command or step that swaps."""

    def __init__(
        self,
        spec: BackendSpec,
        source: ModelSource,
        choice: Choice,
        ranks: int,
        on_death: Callable[[Exception], None],
        *,
        excess_bytes: int,
        updates_descriptor: int,
    ) -> None:
        """The workers inherit `updates_descriptor`, which is that of the file that holds updated weights."""
        self._group = _Group()
        record = recorder(source, choice, Shard(0, ranks))
        super().__init__(spec, record, excess_bytes=excess_bytes, grows_on_demand=True, sum_shards=self._group.sum)
        self.runs_ahead = runs_ahead(spec.device, ranks)
        self._excess_bytes = excess_bytes
        self._is_closing = False
        self._files = source.files
        self._choice = choice
        self._ranks = ranks
        self._on_death = on_death
        self._updates_descriptor = updates_descriptor
        self._workers: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._death: Exception | None = None
        self._dead = threading.Event()
        self._rendezvous = tempfile.mkdtemp(prefix="headrace-")

    def load(self, limits: Limits, swap_dir: Path | None, loaded: Callable[[int], None]) -> None:
        for rank in range(1, self._ranks):
            # The worker gets a process session of its own, so that Ctrl-C reaches only the application.
            process = subprocess.Popen(
                [sys.executable, "-c", _WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True,
                env={"NCCL_SOCKET_IFNAME": "lo", **os.environ}, pass_fds=[self._updates_descriptor],
            )  # fmt: skip
            watcher = threading.Thread(
                target=self._watch, args=(process, rank), name=f"headrace-rank-{rank}", daemon=True
            )
            self._workers.append((process, watcher))
            watcher.start()
            assignment = _Assignment(
                address=self._files.address, choice=self._choice, shard=Shard(rank, self._ranks), limits=limits,
                layout=self.spec.layout, excess_bytes=self._excess_bytes, swap_dir=swap_dir,
                rendezvous=self._rendezvous,
            )  # fmt: skip
            _send(process.stdin, sys.path)
            _send(process.stdin, assignment)
        super().load(limits, swap_dir, loaded)
        while self._answers.qsize() < len(self._workers) and not self._dead.wait(0.02):
            loaded(0)
        self._collect_answers()
        self._held_by_all = super().blocks_held
        self._group.join(self._rendezvous, Shard(0, self._ranks), self.spec.device)

    def _watch(self, process: "subprocess.Popen[bytes]", rank: int) -> None:
        assert process.stdout
        last: Any = None
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while not isinstance(last := pickle.load(process.stdout), Exception):
                self._answers.put(last)
        code = process.wait()
        ending = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        cause = last if isinstance(last, Exception) else None
        message = f"the worker of rank {rank} (process {process.pid}) {f'failed: {cause}' if cause else ending}"
        self._death = self._death or caused_by(RuntimeError(message), cause)
        self._dead.set()
        self._answers.put(self._death)
        if not self._is_closing:
            self._on_death(self._death)
        # The other workers may be waiting for the dead one in a collective, and rank 0 for them.
        for other, _ in self._workers:
            other.kill()
        if self.spec.device.type != "cpu":
            self._group.abort()

    def _collect_answers(self) -> list[Any]:
        answers: list[Any] = []
        while len(answers) < len(self._workers) and not self._death:
            answers.append(self._answers.get())
        if self._death:
            raise self._death
        return answers

    def _command(self, method: str, *arguments: Any) -> None:
        for process, _ in self._workers:
            _send(process.stdin, _Command(method, arguments))
        for ran_out, message in filter(None, self._collect_answers()):
            raise (MemoryError if ran_out else RuntimeError)(message)

    @property
    def blocks_held(self) -> int:
        return self._held_by_all

    def grow(self, blocks: int) -> None:
        self._command("grow", blocks)
        super().grow(blocks)
        self._held_by_all = super().blocks_held

    def limit_cache(self, blocks: int) -> None:
        self._command("limit_cache", blocks)
        super().limit_cache(blocks)
        self._held_by_all = super().blocks_held

    def free_cache(self) -> None:
        self._held_by_all = 0  # should any rank fail
        self._command("free_cache")
        super().free_cache()
        self._held_by_all = super().blocks_held

    def set_adapter(self, slot: int, adapter: Lora | None, packed: Packed | None = None) -> None:
        self._command("set_adapter", slot, adapter)
        super().set_adapter(slot, adapter, packed)

    def write_weights(self, tensors: Tensors, changed: set[str]) -> None:
        self._command("write_weights", tensors, changed)
        super().write_weights(tensors, changed)

    def sleep(self, keeps_weights: bool) -> None:
        super().sleep(keeps_weights)
        self._command("sleep", keeps_weights)

    def wake(self) -> None:
        self._command("wake")
        super().wake()
        self._held_by_all = super().blocks_held

    def launch(self, work: Work) -> Handle:
        for process, _ in self._workers:
            _send(process.stdin, work)
        handle = super().launch(work)
        if (work.swap_outs or work.swap_ins) and (errors := list(filter(None, self._collect_answers()))):
            handle.swap_error = OSError(errors[0])
        return handle

    def collect(self, handle: Handle) -> Sampled:
        sampled = super().collect(handle)
        if self._death:  # an aborted collective leaves garbage
            raise self._death
        return sampled

    def check(self, error: Exception) -> None:
        # The ranks may now be at different collectives, so no step can be retried.
        self._dead.wait(2)
        raise self._death or error

    def close(self) -> None:
        self._is_closing = True
        for process, _ in self._workers:
            process.kill()
        for process, watcher in self._workers:
            watcher.join()
            with contextlib.suppress(OSError), process:
                pass
        self._group.leave()
        super().close()
        shutil.rmtree(self._rendezvous, ignore_errors=True)


def serve() -> None:
    """Runs a worker process, which exits as soon as its parent's end of the pipe closes."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not reach the pipe
    task: _Assignment = pickle.load(sys.stdin.buffer)
    commands: queue.SimpleQueue[Work | _Command] = queue.SimpleQueue()

    def listen() -> None:
        _relay(sys.stdin.buffer, commands)
        shutil.rmtree(task.rendezvous, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        torch.set_num_threads(task.choice.numerics.threads)
        source = ModelSource(*task.address)
        spec, group = task.choice.make(source, task.shard, task.layout), _Group()
        record = recorder(source, task.choice, task.shard)
        runner = Runner(spec, record, excess_bytes=task.excess_bytes, grows_on_demand=True, sum_shards=group.sum)
        runner.load(task.limits, task.swap_dir, lambda size: None)
        _send(answers, "")
        group.join(task.rendezvous, task.shard, spec.device)
        while True:
            work = commands.get()
            if isinstance(work, _Command):
                _send(answers, work.run(runner))
                continue
            handle = runner.launch(work)
            runner.backend.flush()
            runner.collect(handle)
            if work.swap_outs or work.swap_ins:
                _send(answers, describe(handle.swap_error) if handle.swap_error else "")
    except BaseException as error:
        with contextlib.suppress(OSError):
            _send(answers, caused_by(HeadraceError(describe(error)), error))
        os._exit(1)
