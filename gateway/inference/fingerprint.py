"""A hash of what a request means, so that a retry may differ in its layout and in whether it streams.

Receipts store it, so a request must keep its fingerprint from one release to the next. A new field therefore
counts only where it is set.
"""

import hashlib

import msgspec
from msgspec.structs import replace

from saltgate.engine.text.chat import Json
from saltgate.gateway.images import SentImage
from saltgate.gateway.inference.request import InferenceRequest
from saltgate.gateway.prompts import Conversation, Prompt, TextPart

_REQUEST_FIELDS = ("route", "model", "caching", "fits_context", "tier")
_CHAT_FIELDS = ("messages", "tools", "tool_choice", "thinking", "continues")
_ANSWER_FIELDS = ("schema", "param", "is_exact", "description")
_UNSET_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}


def fingerprint_of(request: InferenceRequest) -> bytes:
    sampling = msgspec.to_builtins(request.sampling, str_keys=True)
    binding = {name: one.value for name, one in request.omissions.extra_fields.items() if one.is_binding}
    meaning = _part_of(request, _REQUEST_FIELDS) | {
        "prompts": [_meaning_of(prompt) for prompt in request.prompts],
        "sampling": sampling if request.caching.prewarm else _UNSET_PENALTIES | sampling,
        **_where_set(may_truncate=request.may_truncate, extra_fields=binding, encoding=request.encoding),
    }
    return hashlib.sha256(msgspec.json.encode(msgspec.to_builtins(meaning), order="sorted")).digest()


def first_release_fingerprint_of(request: InferenceRequest) -> bytes:
    """That release took a budget and an effort for reasoning, and left them out of its receipts."""
    prompts = [replace(one, effort=None) if isinstance(one, Conversation) else one for one in request.prompts]
    sampling = replace(request.sampling, reasoning_budget=None)
    return fingerprint_of(replace(request, prompts=prompts, sampling=sampling))


def _meaning_of(prompt: Prompt) -> object:
    if not isinstance(prompt, Conversation):
        return prompt
    markers = [
        {"place": one.position and prompt.position_in_chat(one.position), "ttl": one.ttl, "param": one.param}
        for one in prompt.markers
    ]
    options = {name: value for name, value in prompt.template_options.items() if name != "enable_thinking"}
    chat, answer = (
        _part_of(prompt.chat, _CHAT_FIELDS),
        prompt.answer and _part_of(prompt.answer, _ANSWER_FIELDS),
    )
    return (
        chat
        | {"answer": answer, "markers": markers}
        | _where_set(template_options=options, effort=prompt.effort, images=_images_of(prompt))
    )


def _images_of(conversation: Conversation) -> list[object]:
    """Each image, with its message and the number of characters before it there."""
    images: list[object] = []
    for index, message in enumerate(conversation.messages if conversation.all_images else ()):
        characters = 0
        for part in message.parts:
            if isinstance(part, TextPart):
                characters += len(part.text)
            elif isinstance(part, SentImage):
                images.append((index, characters, part.digest, part.detail))
    return images


def _part_of(whole: object, names: tuple[str, ...]) -> Json:
    return {name: getattr(whole, name) for name in names}


def _where_set(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}
