"""What we send an upstream."""

import msgspec

from saltgate.engine.text.chat import Chat, Json, JsonAnswer, Message
from saltgate.gateway.backends.interface import Job
from saltgate.gateway.prompts import Conversation


def request_for(job: Job, remote_model: str, max_tokens: int | None) -> tuple[str, bytes]:
    """The path and the body. It always asks for a stream, so that an interrupted reply can be counted."""
    body: Json = msgspec.to_builtins(job.sampling, str_keys=True)  # without those that are unset
    prompt, sampling = job.rendered.prompt, job.sampling
    if max_tokens:
        body["max_tokens"] = max_tokens
        if sampling.min_tokens > max_tokens:
            body["min_tokens"] = max_tokens
    body |= {
        "model": remote_model,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "cache_salt": job.salt.hex(),
    }
    if job.tier in ("priority", "flex"):
        body["service_tier"] = job.tier
    if not isinstance(prompt, Conversation):
        return "/completions", msgspec.json.encode(body | {"prompt": prompt})
    if sampling.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": sampling.logprobs}
    return "/chat/completions", msgspec.json.encode(body | _chat_fields(prompt.chat))


def _chat_fields(chat: Chat) -> Json:
    fields: Json = {"messages": [_message(message) for message in chat.messages]}
    if chat.tools:
        fields |= _tool_fields(chat)
    if chat.answer:
        fields["response_format"] = _response_format(chat.answer)
    if chat.thinking is not None:
        fields["chat_template_kwargs"] = {"enable_thinking": chat.thinking}
    if chat.continues:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return fields


def _message(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}


def _with_text_arguments(call: Json) -> Json:
    if isinstance(arguments := call["function"]["arguments"], str):
        return call
    return call | {"function": call["function"] | {"arguments": msgspec.json.encode(arguments).decode()}}


def _tool_fields(chat: Chat) -> Json:
    choice = chat.tool_choice
    is_named = choice.mode == "required" and len(choice.names) == 1
    # Few servers know `allowed_tools`, so they are shown only those.
    shown = chat.tools if is_named or not chat.callable_tools else chat.callable_tools
    functions = [tool.declaration["function"] | ({"strict": True} if tool.strict else {}) for tool in shown]
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": {"type": "function", "function": {"name": choice.names[0]}}
        if is_named
        else choice.mode,
        **({} if choice.parallel else {"parallel_tool_calls": False}),
    }


def _response_format(answer: JsonAnswer) -> Json:
    if answer.schema is None:
        return {"type": "json_object"}
    described = {"description": answer.description} if answer.description else {}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": answer.schema, **described}}
