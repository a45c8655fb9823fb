"""Engines of real shapes, with random weights that are made on the device."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from saltgate.engine.config import EngineConfig
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.formats.int4 import GROUP
from saltgate.engine.loading.loader import assemble
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.weights.tensors import Tensors

_AS_AWQ = {"quantization_config": {"quant_method": "awq", "group_size": GROUP}}  # so it needs no calibration


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def matrices(self) -> list[tuple[int, int]]:
        """The outputs and inputs of one layer's products."""
        hidden, inner = self.hidden_size, self.intermediate_size
        qkv = hidden + 2 * self.num_key_value_heads * self.head_size
        return [(qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]


SHAPES = {
    "1B": Shape(2048, 8192, 16, 32, 8, 128_256),
    "8B": Shape(4096, 14_336, 32, 32, 8, 128_256),
}  # Llama 3's


class _RandomTensors(Tensors):
    def __init__(self, device: torch.device, *, is_awq: bool) -> None:
        self._device = device
        self._is_awq = is_awq

    def __contains__(self, name: str) -> bool:
        return self._is_awq and name.startswith("model.layers.") and name.endswith(".qweight")

    def read(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        if name.endswith((".qweight", ".qzeros")):
            return torch.randint(-(2**31), 2**31 - 1, shapes[0], dtype=torch.int32, device=self._device)
        if name.endswith(".scales"):
            return torch.rand(shapes[0], device=self._device).half() * 0.005
        return torch.randn(shapes[0], device=self._device) * 0.02 + (len(shapes[0]) == 1)


class _RandomSource(ModelSource):
    store = None

    @cached_property
    def tensors(self) -> Tensors:
        return _RandomTensors(self.placement.device, is_awq=self.placement.quantization == "int4")


def random_engine(shape: Shape, folder: Path, **settings: Any) -> EngineCore:
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "max_position_embeddings": 32_768,
        **shape._asdict(),
    }
    (folder / "config.json").write_text(
        json.dumps(config | (_AS_AWQ if settings["quantization"] == "int4" else {}))
    )
    (folder / "model.safetensors").touch()
    tokenizer = Tokenizer(models.BPE({f"w{token}": token for token in range(shape.vocab_size)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    engine_config = EngineConfig(model=str(folder), **settings)
    return assemble(engine_config, _RandomSource(engine_config))
