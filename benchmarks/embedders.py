"""Servers and libraries that embed texts, behind one interface."""

import base64
import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.servers import Command, Endpoint

TEXTS_IN_A_REQUEST = 128
REQUESTS_AT_ONCE = 4

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class Embedder:
    settings: str
    embed: Callable[[list[str]], Vectors]
    processes: Sequence[psutil.Process]

    def processor_seconds(self) -> float:
        family = [one for parent in self.processes for one in (parent, *parent.children(recursive=True))]
        return sum(times.user + times.system for times in (one.cpu_times() for one in family))


@contextmanager
def over_http(settings: str, endpoint: Endpoint, model: str, process: psutil.Process) -> Iterator[Embedder]:
    """A server's `/v1/embeddings`, asked for base64 as OpenAI's own client does."""
    headers = {"authorization": f"Bearer {endpoint.key}"}
    client = httpx.Client(base_url=endpoint.url, headers=headers, timeout=600, trust_env=False)

    def request(texts: list[str]) -> Vectors:
        body = {"model": model, "input": texts, "encoding_format": "base64"}
        data = client.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
        return np.stack([_decoded(one["embedding"]) for one in sorted(data, key=lambda one: one["index"])])

    def embed(texts: list[str]) -> Vectors:
        parts = (texts[at : at + TEXTS_IN_A_REQUEST] for at in range(0, len(texts), TEXTS_IN_A_REQUEST))
        return np.concatenate(list(threads.map(request, parts)))

    with client, ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        yield Embedder(settings, embed, [process])


@contextmanager
def in_a_library(
    python: Path, model: str, file: str | None, processes: int, threads: int, batch_sizes: Sequence[int]
) -> Iterator[list[Embedder]]:
    """One for each batch size. A library gets all its texts at once, so that it can sort them by length."""
    command: Command = [python, Path(__file__).with_name("embedding_library.py"), model, str(threads)]
    command += [file] if file else []
    variables = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONSAFEPATH": "1", "TQDM_DISABLE": "1"}
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables)
    with ExitStack() as stack:
        workers = [stack.enter_context(start(command)) for _ in range(processes)]
        layout, own = f"{processes} x {threads} threads", [psutil.Process(one.pid) for one in workers]
        yield [
            Embedder(f"{layout}, batches of {size}", partial(_shared_out, workers, size), own)
            for size in batch_sizes
        ]


def _shared_out(workers: Sequence[subprocess.Popen[str]], batch_size: int, texts: list[str]) -> Vectors:
    by_length = np.argsort([len(text) for text in texts])
    shares = [by_length[index :: len(workers)] for index in range(len(workers))]
    for worker, share in zip(workers, shares, strict=True):
        print(json.dumps([[texts[index] for index in share], batch_size]), file=worker.stdin, flush=True)
    lines = [worker.stdout.readline() for worker in workers if worker.stdout]
    if not all(lines):
        raise SystemExit("A library has failed.")
    vectors = np.concatenate([_decoded(line) for line in lines]).reshape(len(texts), -1)
    return vectors[np.argsort(np.concatenate(shares))]


def _decoded(text: str) -> Vectors:
    return np.frombuffer(base64.b64decode(text), np.float32)
