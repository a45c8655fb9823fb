"""How a request asks for reasoning. Clients mix the APIs' fields, so each dialect takes them all."""

from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct, field

from saltgate.engine.sampling_params import LARGEST_COUNT, SamplingParams
from saltgate.engine.text.chat import Effort, Json
from saltgate.gateway.dialects.fields import SamplingFields
from saltgate.gateway.validation import validated

EffortLevel = Annotated[str, Meta(pattern=r"^[\w.-]{1,32}$")]
_Budget = Annotated[int, Meta(ge=-1, le=LARGEST_COUNT)]  # -1 is no limit


class Thinking(Struct, frozen=True):
    """Anthropic's field."""

    type: str
    budget_tokens: _Budget | None = None
    display: str | None = None


class ReasoningOptions(Struct, frozen=True):
    """The field of OpenAI's Responses, with what OpenRouter adds to it."""

    effort: EffortLevel | None = None
    enabled: bool | None = None
    max_tokens: _Budget | None = None


class _TemplateSwitch(Struct, frozen=True):
    enable_thinking: bool | None = None


class ReasoningSettings(NamedTuple):
    """The settings that reach the chat template. `Chat` explains them."""

    thinking: bool | None = None
    effort: Effort | None = None
    template_options: Json = {}  # noqa: RUF012
    budget_param: str = ""


class ReasoningFields(SamplingFields, frozen=True, kw_only=True):
    reasoning_effort: EffortLevel | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: Thinking | None = None
    thinking_token_budget: _Budget | None = None
    chat_template_kwargs: Annotated[dict[str, Any], Meta(max_length=64)] = field(default_factory=dict)

    def sampling(self, **translated: Any) -> SamplingParams:
        return super().sampling(reasoning_budget=self._budget()[1], **translated)

    def reasoning_settings(self) -> ReasoningSettings:
        """The template's own switch outranks the others, and any effort but "none" turns reasoning on."""
        options, thinking, effort = self.chat_template_kwargs, self.reasoning.enabled, None
        if level := self.reasoning_effort or self.reasoning.effort:
            effort = Effort(level, "reasoning_effort" if self.reasoning_effort else "reasoning.effort")
            thinking = level != "none"
        if self.thinking:
            thinking = self.thinking.type != "disabled"
        if options:
            options = {name: value for name, value in options.items() if value is not None}
            switch = validated(_TemplateSwitch, options, strict=False, at="chat_template_kwargs")
            if switch.enable_thinking is not None:
                thinking = options["enable_thinking"] = switch.enable_thinking
        return ReasoningSettings(thinking, effort, options, self._budget()[0])

    def _budget(self) -> tuple[str, int | None]:
        """The field that has one, and its tokens."""
        for param, budget in (
            ("thinking_token_budget", self.thinking_token_budget),
            ("thinking.budget_tokens", self.thinking.budget_tokens if self.thinking else None),
            ("reasoning.max_tokens", self.reasoning.max_tokens),
        ):
            if budget is not None:
                return param, None if budget < 0 else budget
        return "", None
