"""What is kept to explain a reply: its settings in each record, and its text if the tenant has opted in."""

from collections.abc import Iterable, Iterator

import msgspec

from saltgate.billing.content.transcripts.encoding import encode
from saltgate.billing.content.transcripts.schemas import NewTranscript, Passage
from saltgate.billing.metering.schemas import Sampling, UsageRecord
from saltgate.engine.text.parts import whole_blocks
from saltgate.gateway.backends.output import Output
from saltgate.gateway.encoding import rows_of
from saltgate.gateway.images import ImagePart, SentImage
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import (
    CallPart,
    Conversation,
    ConversationMessage,
    Prompt,
    ReasoningPart,
    TextPart,
)


def sampling_of(request: InferenceRequest) -> Sampling:
    """The request's settings, with only a count or a kind for those that hold the tenant's text."""
    if encoding := request.encoding:
        return Sampling(
            inputs=len(request.prompts), dimensions=encoding.dimensions, truncates=bool(encoding.truncation)
        )
    given, prompt = request.sampling, request.prompts[0]
    chat = prompt if isinstance(prompt, Conversation) else None
    constraint = given.constraint.kind if given.constraint else None
    return Sampling(
        n=given.n,
        max_tokens=given.max_tokens,
        min_tokens=given.min_tokens,
        temperature=given.temperature,
        top_p=given.top_p,
        top_k=given.top_k,
        min_p=given.min_p,
        repetition_penalty=given.repetition_penalty,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        seed=given.seed,
        ignore_eos=given.ignore_eos,
        logprobs=given.logprobs,
        echo=given.echo,
        reasoning_budget=given.reasoning_budget,
        thinking=chat.thinking if chat else None,
        effort=chat.effort.level if chat and chat.effort else None,
        format="json" if chat and chat.answer else constraint,
        tool_choice=chat.tool_choice.mode if chat and chat.tools else None,
        tools=len(chat.tools) if chat else 0,
        stops=len(given.stop) + len(given.stop_token_ids),
        logit_biases=len(given.logit_bias),
        bad_words=len(given.bad_words),
    )


def transcript_of(record: UsageRecord, request: InferenceRequest, outputs: list[Output]) -> NewTranscript:
    prompts = (passage for index, one in enumerate(request.prompts) for passage in _prompt(one, index))
    reply = _scores(outputs) if request.kind == "reranking" else _reply(outputs)
    content = encode([*_text_settings(request), *prompts], list(reply))
    is_batch = record.tier == "batch"
    return NewTranscript(
        record.id, record.tenant_id, record.created_at, record.finished_at, is_batch, content
    )


def _text_settings(request: InferenceRequest) -> Iterable[Passage]:
    given, prompt = request.sampling, request.prompts[0]
    settings = {name: getattr(given, name) for name in ("stop", "stop_token_ids", "logit_bias", "bad_words")}
    settings["format"] = given.constraint and given.constraint.value
    settings["query"] = request.encoding and request.encoding.query
    if isinstance(prompt, Conversation):
        settings["format"] = prompt.answer.schema if prompt.answer else settings["format"]
        settings |= {"tool_choice": prompt.tool_choice.names, "template_options": prompt.template_options}
    return (Passage("setting", _json(value), name=name) for name, value in settings.items() if value)


def _prompt(prompt: Prompt, index: int) -> Iterator[Passage]:
    if isinstance(prompt, str):
        yield Passage("text", prompt, index=index)
    elif isinstance(prompt, list):
        yield Passage("token_ids", _json(prompt), index=index)
    else:
        for tool in prompt.tools:
            yield Passage("tool", _json(tool.declaration["function"]), name=tool.name)
        for message in prompt.messages:
            yield from _message(message)


def _message(message: ConversationMessage) -> Iterator[Passage]:
    for part in message.parts:
        if isinstance(part, CallPart):
            arguments = part.arguments if isinstance(part.arguments, str) else _json(part.arguments)
            yield Passage("call", arguments, message.role, part.name, part.id)
        elif isinstance(part, ReasoningPart):
            yield Passage("reasoning", part.text, message.role)
        else:
            text = part.text if isinstance(part, TextPart) else _description_of(part)
            yield Passage("text", text, message.role, message.name, message.call_id)


def _description_of(image: SentImage | ImagePart) -> str:
    """Enough to tell which image it was. The image itself is not kept."""
    size = (
        f", {image.media_type}, {image.width} by {image.height} pixels"
        if isinstance(image, ImagePart)
        else ""
    )
    return f"[An image of {len(image.data):,} bytes{size}, with the SHA-256 {image.digest.hex()}]"


def _reply(outputs: list[Output]) -> Iterator[Passage]:
    by_choice: dict[int, list[Output]] = {}
    for output in outputs:
        by_choice.setdefault(output.choice, []).append(output)
    for choice, its_outputs in sorted(by_choice.items()):
        for part in whole_blocks(part for output in its_outputs for part in output.parts):
            yield Passage(part.kind, part.text, "assistant", part.name or None, part.call_id or None, choice)


def _scores(outputs: list[Output]) -> Iterator[Passage]:
    """A reranker's scores, in the documents' order. Vectors would explain nothing, so they are not kept."""
    return (Passage("text", _json(rows_of(one.values, 1)[0].tolist()), "assistant") for one in outputs)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
