"""Models of real shapes, with random weights that are made on the device."""

import json
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from saltgate.engine.config import Quantization
from saltgate.engine.formats.int4 import GROUP
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.layers.gemma4 import Gemma4Layer
from saltgate.engine.weights.tensors import Tensors

_AS_AWQ = {"quantization_config": {"quant_method": "awq", "group_size": GROUP}}  # so it needs no calibration
_UNQUANTIZED = {"quantization": "none"}
_END = "<|end|>"


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int

    def matrices(self) -> list[tuple[int, int]]:
        """The outputs and inputs of one layer's products."""
        hidden, inner, queries = (
            self.hidden_size,
            self.intermediate_size,
            self.num_attention_heads * self.head_dim,
        )
        qkv = queries + 2 * self.num_key_value_heads * self.head_dim
        return [(qkv, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]


class Model(NamedTuple):
    """`config` has what config.json says besides the shape, and `settings` are the engine's."""

    name: str
    shape: Shape
    config: dict[str, Any]
    settings: dict[str, Any] = _UNQUANTIZED

    def in_formats(self, weights: Quantization, cache: str = "auto") -> Self:
        name = self.name + f" {weights}" * (weights != "none") + f", {cache} cache" * (cache != "auto")
        return self._replace(
            name=name, settings=self.settings | {"quantization": weights, "kv_cache_dtype": cache}
        )

    def write_config(self, folder: Path) -> None:
        config = {
            "dtype": "bfloat16",
            "max_position_embeddings": 40_960,
            **self.shape._asdict(),
            **self.config,
        }
        config["eos_token_id"] = self.shape.vocab_size - 1
        is_int4 = self.settings["quantization"] == "int4"
        (folder / "config.json").write_text(json.dumps(config | (_AS_AWQ if is_int4 else {})))

    def write_checkpoint(self, folder: Path) -> None:
        """Writes all but the weights. The tokenizer has every byte, so that any grammar can be kept to."""
        self.write_config(folder)
        (folder / "model.safetensors").touch()
        words = sorted(pre_tokenizers.ByteLevel.alphabet())
        words += [f"w{token}" for token in range(len(words), self.shape.vocab_size - 1)]
        tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([_END])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))


_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
_QWEN3_MOE = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}
LLAMA_1B = Model("1B", Shape(2048, 8192, 16, 32, 8, 64, 128_256), _LLAMA)
LLAMA_8B = Model("8B", Shape(4096, 14_336, 32, 32, 8, 128, 128_256), _LLAMA)
# A quarter of the layers of Qwen3 30B, and of Qwen3.5 9B. Their other sizes are their families' defaults.
EXPERTS = Model("experts", Shape(2048, 6144, 12, 32, 4, 128, 151_936), _QWEN3_MOE)
HYBRID = Model("DeltaNet", Shape(4096, 12_288, 8, 16, 4, 256, 248_320), {"model_type": "qwen3_5_text"})


def of_each_family(shape: Shape, window: int) -> list[Model]:
    """Models of few layers. Every expert is chosen, or rounding would now and then choose another."""
    configs: dict[str, dict[str, Any]] = {
        "llama": {},
        "mistral": {"sliding_window": window},
        "qwen2": {},
        "qwen3": {},
        "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
        "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": shape.intermediate_size // 4},
        "gemma3_text": {"sliding_window": window, "sliding_window_pattern": 2},
        "gemma4_text": {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "sliding_window": window,
            "global_head_dim": 2 * shape.head_dim,
            "attention_k_eq_v": True,
            "vocab_size_per_layer_input": shape.vocab_size,
            "final_logit_softcapping": 30.0,
        },
        "gpt_oss": {"sliding_window": window, "num_local_experts": 4},
        "deepseek_v3": {
            "first_k_dense_replace": 1,
            "n_routed_experts": 8,
            "topk_group": 1,
            "n_group": 1,
            "moe_intermediate_size": shape.intermediate_size // 4,
        },
        "qwen3_5_text": {
            "full_attention_interval": 2,
            "linear_num_key_heads": shape.num_key_value_heads,
            "linear_num_value_heads": shape.num_attention_heads,
            "linear_key_head_dim": shape.head_dim,
            "linear_value_head_dim": shape.head_dim,
        },
    }
    return [Model(family, shape, {"model_type": family, **own}) for family, own in configs.items()]


class _RandomTensors(Tensors):
    """Each follows from its name. Products keep their input's size, so the context shows in the logits."""

    def __init__(self, device: torch.device, *, is_awq: bool, key_norm: float) -> None:
        # A state that lasts, and norms and scalars that keep a size.
        self._means = {"A_log": -4, "k_norm.weight": key_norm, ".weight": 1, "layer_scalar": 1}
        self._generator = torch.Generator(device)
        self._is_awq = is_awq

    def __contains__(self, name: str) -> bool:
        return self._is_awq and name.startswith("model.layers.") and name.endswith(".qweight")

    def read(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        generator, shape = self._generator.manual_seed(zlib.crc32(name.encode())), shapes[0]
        empty = torch.empty(shape, device=generator.device)
        if name.endswith((".qweight", ".qzeros")):
            return empty.int().random_(-(2**31), 2**31 - 1, generator=generator)
        if name.endswith(".scales"):
            return empty.uniform_(0, 0.25 * (shape[0] * GROUP) ** -0.5, generator=generator).half()
        if len(shape) > 1:
            return empty.normal_(0, shape[-1] ** -0.5, generator=generator)
        mean = next((one for ending, one in self._means.items() if name.endswith(ending)), 0)
        return empty.normal_(mean, 0.02, generator=generator)


class RandomSource(ModelSource):
    store = None

    @cached_property
    def tensors(self) -> Tensors:
        # In Gemma 4, only the keys' norm scales the scores.
        key_norm = 0.1 if isinstance(self.plan.layers[0], Gemma4Layer) else 1
        is_awq = self.placement.quantization == "int4"
        return _RandomTensors(self.placement.device, is_awq=is_awq, key_norm=key_norm)
