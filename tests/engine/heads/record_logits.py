"""Records the logits that the `speculators` package gives for the tiny heads.

Its pins exclude our version of transformers, so it is no dependency. To record them again:

    pip install --no-deps --target ORACLE speculators==0.9.0 hs-connectors==0.9.0 \
        loguru pydantic-settings python-dotenv
    PYTHONPATH=ORACLE python -m tests.engine.heads.record_logits
"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from harness.heads import DRAFT_STEPS, HEAD_VARIANTS, sample_for_head, write_head

LOGITS = Path(__file__).with_name("speculators-0.9.0.safetensors")


def logits_of(folder):
    """As [draft steps, rows, draft vocabulary]. Later steps are fed the sample's own tokens."""
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    config = Eagle3SpeculatorConfig(**json.loads((folder / "config.json").read_text()))
    config.transformer_layer_config._attn_implementation = "eager"
    head, steps = Eagle3DraftModel(config), []
    missing, unexpected = head.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    assert not unexpected
    assert all(name.startswith("verifier_") for name in missing)
    head.lm_head.register_forward_hook(lambda _module, _inputs, logits: steps.append(logits[0]))
    tokens, features = sample_for_head()
    following = torch.tensor([tokens[1:]])
    with torch.no_grad():
        head(features[None, :-1], following, torch.zeros_like(following), ttt_steps=DRAFT_STEPS)
    return torch.stack(steps)[:, : len(tokens) - DRAFT_STEPS].contiguous()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        heads = {name: write_head(Path(scratch, name), **own) for name, own in HEAD_VARIANTS.items()}
        save_file({name: logits_of(folder) for name, folder in heads.items()}, LOGITS)
