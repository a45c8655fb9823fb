"""Layers for multi-token prediction, made by `transformers` and saved under their published names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from harness.checkpoints import write_checkpoint

_OWN_PARTS = ("enorm", "hnorm", "eh_proj", "post_norm")
_QWEN_PARTS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_LETTERS = range(97, 107)

_PAIRS = [
    letter
    for first in _LETTERS
    for letter in (first, *(one for second in range(first + 1, _LETTERS.stop) for one in (first, second)))
]
SCRIPTS = {"qwen3_5_text": _PAIRS, "glm4_moe": _PAIRS, "deepseek_v3": list(range(32, 132))}
"""What each family learns to recite. The first has each pair of ten letters once, so two tokens tell
the next. Attention is slower to learn that than a recurrent layer.
"""


def predicting_model(folder: Path) -> Any:
    """The checkpoint in `transformers`, told what its `MtpModel` needs to know of every family."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    config = model.config
    config.num_mtp_layers = 1
    config.mtp_layer_types, config.mtp_mlp_layer_types = ["full_attention"], ["sparse"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{config.num_hidden_layers}\."]
    return model


def predicted(predictor: Any, states: Tensor, following: Tensor) -> Tensor:
    """The layer's states for a batch of the model's `states`, and the token that follows each."""
    positions = torch.arange(following.shape[1]).expand_as(following)
    result: Tensor = predictor.forward_layer(0, states, positions, None, input_ids=following)
    return result


def write_predicting(folder: Path, family: str, *, steps: int = 0, **config: Any) -> Path:
    """A small checkpoint with such a layer. Both are random, or trained together to recite its script."""
    model = predicting_model(write_checkpoint(folder, family=family, **config))
    predictor = MtpModel(model, 1)
    for parameter in predictor.layers.parameters():
        if parameter.dim() == 1:  # equal norms would hide a mix-up
            parameter.data += torch.randn_like(parameter) * 0.1
        else:
            parameter.data.normal_(std=model.config.initializer_range)
    if steps:
        _train(model, predictor, torch.tensor(SCRIPTS[family]), steps)
        model.save_pretrained(folder)
    own = {name: one.clone() for name, one in _published(model, predictor)}
    save_file(load_file(file := folder / "model.safetensors") | own, file, {"format": "pt"})
    return folder


def _train(model: Any, predictor: Any, script: Tensor, steps: int) -> None:
    """The layer also learns from its own states, as it gets those for each draft after the first."""
    optimizer = torch.optim.Adam([*model.parameters(), *predictor.layers.parameters()], 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps)
    for _ in range(steps):
        tokens = script[(torch.randint(len(script), (3, 1)) + torch.arange(65)) % len(script)]
        states = [model.model(tokens[:, :-1], use_cache=False).last_hidden_state]
        for depth in (1, 2):
            states.append(predicted(predictor, states[-1][:, :-1], tokens[:, depth:-1]))
        logits = model.lm_head(torch.cat(states, dim=1))
        wanted = torch.cat([tokens[:, depth + 1 :] for depth in range(len(states))], dim=1)
        optimizer.zero_grad()
        functional.cross_entropy(logits.flatten(0, 1), wanted.flatten()).backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
        optimizer.step()
        schedule.step()


def _published(model: Any, predictor: Any) -> Iterator[tuple[str, Tensor]]:
    if model.config.model_type.startswith("qwen"):
        layer = "mtp.layers.0"
        names = {own: f"mtp.{theirs}" for own, theirs in zip(_OWN_PARTS, _QWEN_PARTS, strict=True)}
    else:
        layer = f"model.layers.{model.config.num_hidden_layers}"
        names = {own: f"{layer}.{own}" for own in _OWN_PARTS} | {"post_norm": f"{layer}.shared_head.norm"}
        yield f"{layer}.embed_tokens.weight", model.model.embed_tokens.weight.data
        yield f"{layer}.shared_head.head.weight", model.lm_head.weight.data
    for saved, tensor in predictor.layers[0].state_dict().items():
        part, _, rest = saved.partition(".")
        if not rest.startswith("mlp.experts."):
            yield f"{names.get(part, layer)}.{rest}", tensor
            continue
        matrices = rest.removeprefix("mlp.experts.").split("_")[:-1]  # gate and up, or down
        for index, expert in enumerate(tensor):
            for matrix, weight in zip(matrices, expert.chunk(len(matrices)), strict=True):
                yield f"{layer}.mlp.experts.{index}.{matrix}_proj.weight", weight
