"""Finds what `draft_model` names, and checks that a head is for its target. It imports no torch."""

from contextlib import suppress
from typing import Literal

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.models.families import locate_model, read_plan
from saltgate.engine.models.heads.eagle3_plan import Eagle3Plan, Verifier, is_head, read_eagle3_plan
from saltgate.engine.models.plan import ModelPlan


def speculation_with(draft_model: str) -> Literal["draft", "eagle3"]:
    """How a draft model or head drafts. It may download config.json."""
    found = Checkpoint.locate_config(draft_model)
    return "eagle3" if found and is_head(found) else "draft"


def locate_draft(draft_model: str, *, weights: bool = True) -> Checkpoint:
    """Finds or downloads a draft model or a head. Any other is refused before its weights are fetched."""
    if not ((found := Checkpoint.locate_config(draft_model)) and is_head(found)):
        return locate_model(draft_model, weights=weights)
    read_eagle3_plan(found)
    return found.with_weights(draft_model) if weights else found


def head_for(config: EngineConfig, target: Checkpoint) -> tuple[Checkpoint, Eagle3Plan] | None:
    """The head that `config` names, if any, without its weights. Raises `ModelError` if it does not suit."""
    if not (name := config.draft_model) or config.speculative == "off":
        return None
    if speculation_with(name) == "draft":
        if config.speculative == "eagle3":
            locate_model(name, weights=False)  # for its errors
            raise ModelError(f"speculative is eagle3, but {name} is a whole model; use draft for it")
        return None
    if config.speculative == "draft":
        raise ModelError(f"speculative is draft, but {name} is a draft head; use eagle3 for it")
    plan, wanted = read_eagle3_plan(checkpoint := locate_draft(name, weights=False)), read_plan(target)
    verifier = plan.config.speculators_config.verifier
    if reason := plan.why_not_for(wanted) or _why_not_verifier(verifier, target, wanted):
        named = f" (it names {verifier.name_or_path})" if verifier.name_or_path else ""
        raise ModelError(f"{name} is a head for another model than {config.model}{named}: {reason}")
    return checkpoint, plan


def _why_not_verifier(verifier: Verifier, target: Checkpoint, plan: ModelPlan) -> str | None:
    """A tuned or quantized copy of the verifier is as good, so only a difference in kind or size counts."""
    named, actual = _kind(verifier.architectures), _kind(target.read_json("config.json").get("architectures"))
    # Earlier releases of `speculators` wrote Llama for the verifier of every head that they trained.
    if actual and named not in (None, "Llama", actual):
        return f"it is for a {named} model, and this is a {actual}"
    with suppress(ModelError):  # the verifier need not be on this machine, nor one that can be served
        if verifier.name_or_path and (found := Checkpoint.locate_config(verifier.name_or_path, offline=True)):
            own, count = len(read_plan(found).layers), len(plan.layers)
            return f"that has {own} layers, and the model has {count}" if own != count else None
    return None


def _kind(architectures: object) -> str | None:
    """The family in a list such as `["Qwen3ForCausalLM"]`."""
    if isinstance(architectures, list) and architectures:
        return str(architectures[0]).partition("For")[0]
    return None
