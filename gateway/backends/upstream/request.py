"""What we send an upstream: all that the caller set, in the server's own words, and nothing else."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import msgspec

from saltgate.engine.sampling_params import SamplingParams
from saltgate.engine.text.chat import Chat, Json, JsonAnswer, Message, Tool
from saltgate.engine.text.images import with_results_images_moved
from saltgate.gateway.backends.interface import Job
from saltgate.gateway.backends.showing import with_fewer_images
from saltgate.gateway.backends.upstream.counting import max_tokens_for
from saltgate.gateway.backends.upstream.images import with_image_parts
from saltgate.gateway.backends.upstream.isolation import tagged, uncached_fields
from saltgate.gateway.backends.upstream.profile import ServerProfile
from saltgate.gateway.backends.upstream.refusals import RefusalError
from saltgate.gateway.errors import ApiError, conflicting, unsupported
from saltgate.gateway.images import ImagePart
from saltgate.gateway.prompts import Conversation, Prompt

Advice = Literal["effort", "budget", "max_tokens"]

_DEFAULTS = SamplingParams()
_SAMPLING_NAMES = frozenset(SamplingParams.__struct_fields__)
_OWN_WAY = ("max_tokens", "stop", "reasoning_budget", "constraint")  # of the sampling settings
_NEUTRAL = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,)}
_MENTIONS: dict[Advice, re.Pattern[str]] = {
    "effort": re.compile("effort|does not support thinking", re.IGNORECASE),
    "budget": re.compile("budget", re.IGNORECASE),
    "max_tokens": re.compile("max_(completion_|new_)?tokens"),
}
# With these a caller could rewrite the prompt, and so its tag, or have the server run a template of its own.
_TEMPLATE_INPUTS = frozenset(
    ("messages", "conversation", "tools", "documents", "chat_template", "bos_token", "eos_token", "tokenize")
) | {"add_generation_prompt", "continue_final_message"}


def check(prompt: Prompt, sampling: SamplingParams, profile: ServerProfile) -> None:
    """Refuses by name what would change the reply, and what the server is known to lack."""
    lacks, constraint = profile.lacks, sampling.constraint
    if lacks and (lacking := [name for name in _SAMPLING_NAMES & lacks if _asks_for(name, sampling)]):
        raise _not_taken(min(lacking))
    chat = prompt.chat if isinstance(prompt, Conversation) else None
    if constraint and not ((chat and constraint.kind == "json") or profile.kind.constrain(constraint)):
        raise _not_taken(constraint.param)
    if chat is None:
        return
    if constraint and chat.answer:
        raise conflicting(constraint.param, chat.answer.param)
    if "tool_choice" in lacks and chat.tool_choice.mode == "required":
        raise _not_taken("tool_choice")
    if chat.continues and "continue_final_message" in lacks and not profile.kind.continues_unasked:
        raise _not_taken("messages", "a last message of the assistant's to go on from")
    if chat.template_options:
        _check_template_options(chat.template_options, profile)


def _asks_for(name: str, sampling: SamplingParams) -> bool:
    return getattr(sampling, name) not in (None, getattr(_DEFAULTS, name), *_NEUTRAL.get(name, ()))


def _check_template_options(options: Mapping[str, object], profile: ServerProfile) -> None:
    """A template may put an option's text before the tag, where a caller could imitate another's prompt."""
    if (
        "chat_template_kwargs" in profile.lacks
        and profile.is_probed
        and options.keys() != {"enable_thinking"}
    ):
        raise _not_taken("chat_template_kwargs")
    for name, value in options.items():
        is_word = isinstance(value, int | float) or (
            isinstance(value, str) and re.fullmatch(r"[\w.-]{,32}", value)
        )
        if name in _TEMPLATE_INPUTS or (profile.isolation == "tag" and not is_word):
            raise _not_taken(f"chat_template_kwargs.{name[:100]}")


class UpstreamRequest:
    """One job's request. It always asks for a stream, so that an interrupted reply can be counted.

    Some of it is only advice, and is left out of a further attempt if the server objects to it. So are the
    images that the reply is not to answer.
    """

    def __init__(self, job: Job, profile: ServerProfile, context: int | None) -> None:
        prompt, most_stops = job.rendered.prompt, profile.kind.most_stops
        self._conversation = prompt if isinstance(prompt, Conversation) else None
        self.path = "/chat/completions" if self.chat else "/completions"
        self.context = context
        self.max_tokens = max_tokens_for(job, context)
        self.own_stops = job.sampling.stop[most_stops:]
        self._job = job
        self._profile = profile
        self._advice: set[Advice] = set()  # that the last body had
        self._refused: set[Advice] = set()

    @property
    def chat(self) -> Chat | None:
        return self._conversation.chat if self._conversation else None

    @property
    def images(self) -> Sequence[ImagePart]:
        return self._conversation.images if self._conversation else ()

    def body(self) -> bytes:
        job, profile, self._advice = self._job, self._profile, set()
        body = {"model": profile.config.model, "stream": True} | self._sampling_fields()
        body |= profile.own_fields(job.salt.hex())
        if self.chat:
            body |= self._chat_fields(self.chat)
        else:
            body |= {"prompt": job.rendered.prompt} | uncached_fields(profile)
        if job.tier in ("priority", "flex"):
            body["service_tier"] = job.tier
        for ours, theirs in profile.kind.renames.items():
            if ours in body:
                body[theirs] = body.pop(ours)
        return msgspec.json.encode(job.passed_fields | body)

    def gives_way_to(self, refusal: RefusalError) -> bool:
        """Drops the advice that the server objects to. Returns whether there was any."""
        refused = {advice for advice in self._advice if refusal.mentions(_MENTIONS[advice])}
        if refusal.is_past_the_context:
            refused = self._advice & {"max_tokens"}
        self._refused |= refused
        if "max_tokens" in refused:
            self.max_tokens = None  # the reply is then cut here
        return bool(refused) or (refusal.may_be_for_an_image and self._drops_images())

    def _drops_images(self) -> bool:
        fewer = self._conversation and with_fewer_images(self._conversation, self._job.omissions)
        self._conversation = fewer or self._conversation
        return fewer is not None

    def _sampling_fields(self) -> Json:
        sampling, lacks = self._job.sampling, self._profile.lacks
        fields: Json = msgspec.to_builtins(sampling, str_keys=True)  # without those that are unset
        for name in fields.keys() & _OWN_WAY | fields.keys() & lacks:
            del fields[name]
        if sampling.stop:
            fields["stop"] = sampling.stop[: self._profile.kind.most_stops]
        if fields.get("top_k") in (0, -1):
            fields["top_k"] = self._profile.kind.top_k_off
        if (max_tokens := self.max_tokens) is not None:
            fields[self._profile.limit_field if self.chat else "max_tokens"] = max_tokens
            if sampling.min_tokens > max_tokens:
                fields["min_tokens"] = max_tokens
            if self._job.fits_context or sampling.max_tokens is None:
                self._advice.add("max_tokens")
        if (constraint := sampling.constraint) and self.chat and constraint.kind == "json":
            fields["response_format"] = _response_format(JsonAnswer(constraint.value, constraint.param))
        elif constraint:
            fields |= self._profile.kind.constrain(constraint)
        return fields

    def _chat_fields(self, chat: Chat) -> Json:
        profile, logprobs = self._profile, self._job.sampling.logprobs
        if chat.tools:
            chat = replace(chat, tools=self._shown_tools(chat))
        if profile.isolation == "tag":
            chat = tagged(chat, self._job.salt)
        reasoning_field = None if profile.is_strict else profile.kind.reasoning_field
        if not reasoning_field and any("reasoning_content" in message for message in chat.messages):
            self._job.omissions.add("messages", "The model's server takes no reasoning of earlier turns.")
        fields: Json = {"messages": _messages(chat.messages, self.images, profile, reasoning_field)}
        if chat.thinking is not None or chat.effort or chat.template_options or chat.budget_param:
            fields |= self._reasoning_fields(chat)
        if chat.tools:
            fields |= self._tool_fields(chat)
        if chat.answer:
            fields["response_format"] = _response_format(chat.answer)
        if chat.continues and "continue_final_message" not in profile.lacks:
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        if logprobs is not None:
            fields |= {"logprobs": True, "top_logprobs": logprobs}
        return fields

    def _reasoning_fields(self, chat: Chat) -> Json:
        fields: Json = {}
        options, profile = dict(chat.template_options), self._profile
        takes_options = "chat_template_kwargs" not in profile.lacks or bool(options and not profile.is_probed)
        level, param = (chat.effort.level, chat.effort.param) if chat.effort else (None, "thinking")
        if chat.thinking is False and (level or not takes_options):
            level = "none"  # any other would turn reasoning on
        if level and self._is_taken("effort", param, "reasoning_effort"):
            fields["reasoning_effort"] = level
            if self._profile.kind.reads_effort_in_template:
                options.setdefault("reasoning_effort", level)
        if chat.thinking is not None and not (chat.thinking and fields):
            options.setdefault("enable_thinking", chat.thinking)
        if options and takes_options:
            fields["chat_template_kwargs"] = options
        elif chat.thinking and not level:
            self._leave_out("thinking")
        budget = self._job.sampling.reasoning_budget
        if budget is not None and self._is_taken("budget", chat.budget_param, "thinking_token_budget"):
            fields["thinking_token_budget"] = budget
        return fields

    def _is_taken(self, advice: Advice, param: str, field: str) -> bool:
        if advice in self._refused or field in self._profile.lacks:
            self._leave_out(param)
            return False
        self._advice.add(advice)
        return True

    def _leave_out(self, param: str) -> None:
        self._job.omissions.add(param, "The model's server does not take this.")

    def _shown_tools(self, chat: Chat) -> Sequence[Tool]:
        """Few servers know `allowed_tools`, and some take no tool's name, so they get only those tools."""
        if "tool_choice" in self._profile.lacks:
            return chat.callable_tools
        return chat.tools if self._names_the_tool(chat) or not chat.callable_tools else chat.callable_tools

    def _names_the_tool(self, chat: Chat) -> bool:
        """Whether one tool is demanded, and the server can be told its name."""
        choice = chat.tool_choice
        return choice.mode == "required" and len(choice.names) == 1 and self._profile.kind.names_tools

    def _tool_fields(self, chat: Chat) -> Json:
        choice, kind = chat.tool_choice, self._profile.kind
        functions = (
            tool.declaration["function"] | ({"strict": True} if tool.strict else {}) for tool in chat.tools
        )
        fields: Json = {"tools": [{"type": "function", "function": function} for function in functions]}
        if self._names_the_tool(chat):
            return fields | {"tool_choice": {"type": "function", "function": {"name": choice.names[0]}}}
        if choice.mode != "auto":
            fields["tool_choice"] = choice.mode
        if "parallel_tool_calls" in self._profile.lacks:
            if not choice.parallel:
                self._leave_out("parallel_tool_calls")
        elif choice.parallel != kind.calls_in_parallel:
            fields["parallel_tool_calls"] = choice.parallel
        return fields


def _messages(
    messages: Sequence[Message],
    images: Sequence[ImagePart],
    profile: ServerProfile,
    reasoning_field: str | None,
) -> list[Message]:
    shaped = _with_results_after_calls(messages)
    if images:
        shaped = with_results_images_moved(shaped)
    if profile.constraints:
        shaped = profile.constraints.met_by_roles(shaped)
    if images:
        shaped = [with_image_parts(one, images, profile.kind) for one in shaped]
    return [_assistants(one, reasoning_field) if one["role"] == "assistant" else one for one in shaped]


def _with_results_after_calls(messages: Iterable[Message]) -> list[Message]:
    """Servers want a call's results next. One whose call is not there becomes the user's."""
    groups: list[list[Message]] = []
    by_call: dict[str | None, list[Message]] = {}
    for message in messages:
        if group := by_call.get(message.get("tool_call_id")):
            group.append(message)
        elif message["role"] == "tool":
            groups.append([{"role": "user", "content": f"A tool's result:\n{message['content']}"}])
        else:
            groups.append([message])
            for call in message.get("tool_calls", ()):
                by_call[call["id"]] = groups[-1]
    return [message for group in groups for message in group]


def _assistants(message: Message, reasoning_field: str | None) -> Message:
    changed = dict(message)
    if (reasoning := changed.pop("reasoning_content", None)) and reasoning_field:
        changed[reasoning_field] = reasoning
    if "tool_calls" in message:
        changed["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
    return changed


def _with_text_arguments(call: Json) -> Json:
    """Arguments that were cut short go inside an object, since most servers refuse any that are not JSON."""
    arguments = call["function"]["arguments"]
    text = msgspec.json.encode({"arguments": arguments} if isinstance(arguments, str) else arguments).decode()
    return call | {"function": call["function"] | {"arguments": text}}


def _response_format(answer: JsonAnswer) -> Json:
    if answer.schema is None:
        return {"type": "json_object"}
    described = {"description": answer.description} if answer.description else {}
    strict = {"strict": True} if answer.is_called_strict else {}
    return {
        "type": "json_schema",
        "json_schema": {"name": answer.name or "answer", "schema": answer.schema, **described, **strict},
    }


def _not_taken(param: str, what: str | None = None) -> ApiError:
    return unsupported(param, f"On this model, {what or repr(param)}")
