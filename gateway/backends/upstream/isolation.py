"""Keeps tenants apart on a server whose cache ignores salts, by making their prompts begin differently."""

import base64
import hashlib
import random
from dataclasses import replace

import msgspec

from saltgate.engine.text.chat import Chat, Json, Message
from saltgate.gateway.backends.interface import BackendUsage, Job
from saltgate.gateway.backends.upstream.profile import ServerProfile
from saltgate.gateway.errors import ApiError
from saltgate.gateway.prompts import Conversation

_TAG_TOKENS = 16  # at the most, with the markers of a message of its own
_MOST_TOKENS_BEFORE_A_TAG = 256  # where a template begins with the tools, and so with the first one's name


def tagged(chat: Chat, salt: bytes) -> Chat:
    """The chat with a mark of its salt before each thing that a template may put first.

    That is any system message, the tools, or the first turn if the system text goes with the last one.
    """
    tag = f"[{base64.b32encode(hashlib.sha256(salt).digest())[:10].decode().lower()}]"
    messages = list(chat.messages)
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    turns = [index for index, message in enumerate(messages) if message["role"] != "system"]
    for index, message in enumerate(messages):
        if message["role"] == "system" or (len(turns) > 1 and index == turns[0]):
            messages[index] = _with_tag(message, tag)
    tools = [replace(tool, description=f"{tag} {tool.description or ''}".rstrip()) for tool in chat.tools[:1]]
    return replace(chat, messages=messages, tools=[*tools, *chat.tools[1:]])


def most_tag_tokens(chat: Chat) -> int:
    return _TAG_TOKENS * (4 + sum(message["role"] == "system" for message in chat.messages))


def check_raw_prompt(profile: ServerProfile) -> None:
    """Refuses a plain prompt where a cache would give it away, since a tag would change its sense."""
    if profile.isolation != "tag" or profile.kind.has_slots:
        return
    if profile.cache != "unknown":
        message = (
            "This model's server would share a plain prompt's cache with other tenants. Use a chat route, "
            "or ask the operator to set its cache_isolation."
        )
        raise ApiError(400, "unsupported_parameter", message, param="prompt")
    if not profile.is_probed:
        raise ApiError(
            503, "model_unavailable", "The model's server has not been probed yet; try again shortly."
        )


def uncached_fields(profile: ServerProfile) -> Json:
    """Fields that keep a plain prompt from reading a cache that is shared.

    With the cache off, llama.cpp still picks the slot whose prompt is most alike, and that shows in its time.
    """
    if profile.isolation == "tag" and profile.kind.has_slots:
        return {"cache_prompt": False, "id_slot": random.randrange(profile.slots)}
    return {}


def own_usage(usage: BackendUsage, job: Job, profile: ServerProfile) -> BackendUsage:
    """The usage without its cache reads, unless they are certainly of the caller's own earlier prompts."""
    prompt, is_own = job.rendered.prompt, not (profile.kind.counts_own_warm_up and job.sampling.n > 1)
    if profile.isolation == "tag":
        is_own &= isinstance(prompt, Conversation) and not (
            prompt.tools and usage.reused_tokens <= _MOST_TOKENS_BEFORE_A_TAG
        )
    computed = usage.computed_tokens + usage.reused_tokens
    return usage if is_own else msgspec.structs.replace(usage, computed_tokens=computed, reused_tokens=0)


def _with_tag(message: Message, tag: str) -> Message:
    return {**message, "content": f"{tag}\n{message['content']}" if message["content"] else tag}
