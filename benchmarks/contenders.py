"""The servers that `benchmarks.engines` compares, and the weights that are converted for them and kept."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import peers, servers
from benchmarks.servers import Endpoint
from benchmarks.workloads import KV_TOKENS
from saltgate.engine.devices import machine
from saltgate.engine.formats.sizes import KVFormats
from saltgate.engine.loading.source import ModelSource

INT8, INT4, BFLOAT16, VLLM = "saltgate-int8", "saltgate-int4", "saltgate-bf16", "vllm-bf16"
VLLM_FLOAT32 = "vllm-f32"  # for a processor without bfloat16 instructions

# The peers that are likeliest to be fastest come first, so that the slow ones are known as such at once.
USUAL = INT8, "openvino-int8", "openvino-fp16", "llama-q8_0", "llama-q8_0-flash"
OTHERS = (
    BFLOAT16,
    INT4,
    VLLM,
    VLLM_FLOAT32,
    "llama-bf16",
    "llama-bf16-flash",
    "llama-q4_0",
    "llama-q4_0-flash",
)

_VLLM_DTYPES = {"bf16": "bfloat16", "f32": "float32"}


def product_of(name: str) -> str:
    return name.partition("-")[0]


def is_saltgate(name: str) -> bool:
    return product_of(name) == "saltgate"


def is_rival(name: str) -> bool:
    """Whether int8 is measured against it: a peer with weights of 8 bits or more."""
    return not is_saltgate(name) and "q4_0" not in name


@dataclass(frozen=True)
class Contenders:
    model: str
    source: ModelSource
    installs: dict[str, Path]  # by product
    kept: Path  # the folder for this model's converted weights

    def serving(self, name: str, scratch: Path) -> AbstractContextManager[Endpoint]:
        product, weights, *flash = name.split("-")
        folder, threads = self.source.checkpoint.folder, machine.usable_cores()
        if product == "saltgate":
            return self._saltgate("none" if weights == "bf16" else weights, scratch)
        install = self.installs[product]
        if product == "llama":
            gguf = self._gguf(weights)
            return peers.llama_server(install, gguf, threads, "on" if flash else "off", KV_TOKENS, scratch)
        if product == "openvino":
            exported = peers.export_to_openvino(install, folder, weights, self.kept)
            return peers.openvino(install, exported, threads, KV_TOKENS, scratch)
        dtype = _VLLM_DTYPES[weights]
        kv_bytes = sum(self.source.plan.page_bytes(KV_TOKENS, KVFormats(dtype, dtype)).values())
        return peers.vllm(install, folder, self.model, dtype, kv_bytes, scratch)

    @contextmanager
    def _saltgate(self, quantization: str, scratch: Path) -> Iterator[Endpoint]:
        options: servers.Command = ["--model", self.model, "--device", "cpu", "--quantization", quantization]
        options += ["--speculative", "off", "--kv-cache-tokens", str(KV_TOKENS)]
        with servers.saltgate(scratch, *options, "--weights-dir", self.kept / "saltgate") as server:
            yield server.new_tenant()[1]

    def _gguf(self, kind: str) -> Path:
        if kind == "q4_0":
            return peers.to_q4_0(self.installs["llama"], self._gguf("bf16"))
        return peers.convert(self.installs["llama"], self.source.checkpoint.folder, kind, self.kept)
