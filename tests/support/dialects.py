"""One way to ask in every dialect, through its real SDK and that SDK's stream accumulator."""

import base64
import json
from dataclasses import dataclass, field

import anthropic
import botocore.exceptions
import openai
from anthropic.lib.streaming._messages import accumulate_event

from tests.support.server import MODEL


@dataclass
class Text:
    text: str
    ttl: str | None = None


@dataclass
class Picture:
    data: bytes
    ttl: str | None = None

    @property
    def base64(self):
        return base64.b64encode(self.data).decode()

    @property
    def url(self):
        return f"data:image/png;base64,{self.base64}"


@dataclass
class Call:
    id: str
    name: str
    arguments: dict


@dataclass
class Result:
    id: str
    text: str
    ttl: str | None = None
    picture: Picture | None = None

    def content(self, part_of):
        return [part_of(Text(self.text)), part_of(self.picture)] if self.picture else self.text


@dataclass
class Tool:
    name: str
    schema: dict
    strict: bool = False
    ttl: str | None = None


@dataclass
class Ask:
    """`turns` are roles with their blocks. `choice` is auto, required or a tool's name."""

    turns: list = field(default_factory=lambda: [("user", [Text("Hi")])])
    system: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    choice: str = "auto"
    schema: dict | None = None
    model: str = MODEL
    max_tokens: int = 8
    extra: dict = field(default_factory=lambda: {"temperature": 0})


@dataclass
class Answer:
    """`stop` is stop, length or tool_calls. `writes` are by TTL, where the dialect tells them so."""

    text: str
    reasoning: str
    calls: list
    stop: str
    uncached: int
    read: int
    written: int
    output: int
    cost: str
    writes: dict | None = field(compare=False)
    call_ids: list = field(compare=False)


def present(**fields):
    return {name: value for name, value in fields.items() if value}


def by_ttl(details, pattern):
    before, after = pattern.split("*")
    return {name.removeprefix(before).removesuffix(after): count for name, count in details.items() if count}


def breakpoint_of(block):
    return present(prompt_cache_breakpoint=block.ttl and {"mode": "explicit", "ttl": block.ttl})


def function_of(tool):
    return {"name": tool.name, "description": "A tool.", "parameters": tool.schema, "strict": tool.strict}


class Chat:
    error = openai.APIError

    def __init__(self, tenant, _monkeypatch):
        self.api = tenant.sdk.chat.completions

    def part(self, one):
        if isinstance(one, Picture):
            return {"type": "image_url", "image_url": {"url": one.url}, **breakpoint_of(one)}
        return {"type": "text", "text": one.text, **breakpoint_of(one)}

    def body(self, ask):
        messages = []
        for role, blocks in [("system", ask.system), *ask.turns]:
            messages += [
                {
                    "role": "tool",
                    "tool_call_id": one.id,
                    "content": one.content(self.part),
                    **breakpoint_of(one),
                }
                for one in blocks
                if isinstance(one, Result)
            ]
            texts = [self.part(one) for one in blocks if isinstance(one, Text | Picture)]
            calls = [
                {
                    "id": one.id,
                    "type": "function",
                    "function": {"name": one.name, "arguments": json.dumps(one.arguments)},
                }
                for one in blocks
                if isinstance(one, Call)
            ]
            if texts or calls:
                messages.append({"role": role, **present(content=texts, tool_calls=calls)})
        named = {"type": "function", "function": {"name": ask.choice}}
        tools = [
            {"type": "function", "function": function_of(one), **breakpoint_of(one)} for one in ask.tools
        ]
        schema = ask.schema and {"type": "json_schema", "json_schema": {"name": "it", "schema": ask.schema}}
        return {
            "model": ask.model,
            "messages": messages,
            "max_tokens": ask.max_tokens,
            "prompt_cache_options": {"mode": "explicit"},
            "tool_choice": ask.choice if ask.choice in ("auto", "required") else named,
            "extra_body": ask.extra | present(tools=tools, response_format=schema),
        }

    def events(self, ask):
        return self.api.create(**self.body(ask), stream=True)

    def ask(self, ask, stream):
        if stream:
            with self.api.stream(**self.body(ask), stream_options={"include_usage": True}) as events:
                saltgate = [event.chunk for event in events if event.type == "chunk"][-1].saltgate
                reply = events.current_completion_snapshot
        else:
            reply = self.api.create(**self.body(ask))
            saltgate = reply.saltgate
        [choice], usage, details = reply.choices, reply.usage, reply.usage.prompt_tokens_details
        calls = choice.message.tool_calls or []
        return Answer(
            choice.message.content or "",
            getattr(choice.message, "reasoning_content", ""),
            [(one.function.name, json.loads(one.function.arguments)) for one in calls],
            choice.finish_reason,
            usage.prompt_tokens - details.cached_tokens - details.cache_write_tokens,
            details.cached_tokens,
            details.cache_write_tokens,
            usage.completion_tokens,
            saltgate["cost"],
            None,
            [one.id for one in calls],
        )


class Responses:
    error = openai.APIError

    def __init__(self, tenant, _monkeypatch):
        self.api = tenant.sdk.responses

    def part(self, one, kind="input_text"):
        if isinstance(one, Picture):
            return {"type": "input_image", "image_url": one.url, "detail": "auto", **breakpoint_of(one)}
        return {"type": kind, "text": one.text, **breakpoint_of(one)}

    def body(self, ask):
        items = []
        for role, blocks in [("system", ask.system), *ask.turns]:
            kind = "output_text" if role == "assistant" else "input_text"
            items += [
                {"type": "function_call_output", "call_id": one.id, "output": one.content(self.part)}
                | breakpoint_of(one)
                for one in blocks
                if isinstance(one, Result)
            ]
            texts = [self.part(one, kind) for one in blocks if isinstance(one, Text | Picture)]
            items += [{"role": role, "content": texts}] if texts else []
            items += [
                {
                    "type": "function_call",
                    "call_id": one.id,
                    "name": one.name,
                    "arguments": json.dumps(one.arguments),
                }
                for one in blocks
                if isinstance(one, Call)
            ]
        schema = ask.schema and {"format": {"type": "json_schema", "name": "it", "schema": ask.schema}}
        return {
            "model": ask.model,
            "input": items,
            "max_output_tokens": ask.max_tokens,
            "tools": [{"type": "function", **function_of(one), **breakpoint_of(one)} for one in ask.tools],
            "tool_choice": ask.choice
            if ask.choice in ("auto", "required")
            else {"type": "function", "name": ask.choice},
            "extra_body": ask.extra | {"prompt_cache_options": {"mode": "explicit"}},
            **present(text=schema),
        }

    def events(self, ask):
        return self.api.create(**self.body(ask), stream=True)

    def ask(self, ask, stream):
        if stream:
            with self.api.stream(**self.body(ask)) as accumulator:
                events = list(accumulator)
            reply = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
                item.id for item in reply.output
            ]
            snapshots = {event.item_id: event.snapshot for event in events if hasattr(event, "snapshot")}
            assert list(snapshots.values()) == [
                item.arguments if item.type == "function_call" else item.content[0].text
                for item in reply.output
                if item.type != "reasoning"
            ]
        else:
            reply = self.api.create(**self.body(ask))
        usage, details = reply.usage, reply.usage.input_tokens_details
        calls = [item for item in reply.output if item.type == "function_call"]
        return Answer(
            reply.output_text,
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            [(one.name, json.loads(one.arguments)) for one in calls],
            "length" if reply.status == "incomplete" else "tool_calls" if calls else "stop",
            usage.input_tokens - details.cached_tokens - details.cache_write_tokens,
            details.cached_tokens,
            details.cache_write_tokens,
            usage.output_tokens,
            reply.saltgate["cost"],
            by_ttl(details.cache_write_tokens_details.to_dict(), "ttl_*_tokens"),
            [one.call_id for one in calls],
        )


STOPS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


class Messages:
    error = anthropic.APIError

    def __init__(self, tenant, _monkeypatch):
        self.api = tenant.anthropic.messages

    def body(self, ask):
        def block(one):
            if isinstance(one, Call):
                return {"type": "tool_use", "id": one.id, "name": one.name, "input": one.arguments}
            if isinstance(one, Result):
                return {
                    "type": "tool_result",
                    "tool_use_id": one.id,
                    "content": one.content(block),
                    **control(one),
                }
            if isinstance(one, Picture):
                source = {"type": "base64", "media_type": "image/png", "data": one.base64}
                return {"type": "image", "source": source, **control(one)}
            return {"type": "text", "text": one.text, **control(one)}

        def control(one):
            return present(cache_control=one.ttl and {"type": "ephemeral", "ttl": one.ttl})

        choices = {"auto": {"type": "auto"}, "required": {"type": "any"}}
        return {
            "model": ask.model,
            "max_tokens": ask.max_tokens,
            "system": [block(one) for one in ask.system],
            "messages": [
                {"role": role, "content": [block(one) for one in blocks]} for role, blocks in ask.turns
            ],
            "tools": [
                {"name": one.name, "description": "A tool.", "input_schema": one.schema, "strict": one.strict}
                | control(one)
                for one in ask.tools
            ],
            "tool_choice": choices.get(ask.choice, {"type": "tool", "name": ask.choice}),
            **present(output_config=ask.schema and {"format": {"type": "json_schema", "schema": ask.schema}}),
        }

    def events(self, ask):
        return self.api.create(**self.body(ask), extra_body=ask.extra, stream=True)

    def ask(self, ask, stream):
        if not stream:
            reply = self.api.create(**self.body(ask), extra_body=ask.extra)
            return self.answer(reply, reply.saltgate)
        with self.api.stream(**self.body(ask), extra_body=ask.extra) as events:
            [saltgate] = [event.saltgate for event in events if event.type == "message_delta"]
            return self.answer(events.get_final_message(), saltgate)

    def answer(self, reply, saltgate):
        usage, calls = reply.usage, [block for block in reply.content if block.type == "tool_use"]
        return Answer(
            "".join(block.text for block in reply.content if block.type == "text"),
            "".join(
                block.thinking for block in reply.content if block.type == "thinking" and block.signature
            ),
            [(one.name, one.input) for one in calls],
            STOPS.get(reply.stop_reason, reply.stop_reason),
            usage.input_tokens,
            usage.cache_read_input_tokens,
            usage.cache_creation_input_tokens,
            usage.output_tokens,
            saltgate["cost"],
            by_ttl(usage.cache_creation.to_dict(), "ephemeral_*_input_tokens"),
            [one.id for one in calls],
        )


class Invoke(Messages):
    error = botocore.exceptions.ClientError

    def __init__(self, tenant, monkeypatch):
        self.api = tenant.bedrock(monkeypatch)

    def request(self, ask):
        body = self.body(ask) | ask.extra | {"anthropic_version": "bedrock-2023-05-31"}
        return {"modelId": body.pop("model"), "body": json.dumps(body)}

    def events(self, ask):
        return self.api.invoke_model_with_response_stream(**self.request(ask))["body"]

    def ask(self, ask, stream):
        if not stream:
            reply = anthropic.types.Message.model_validate_json(
                self.api.invoke_model(**self.request(ask))["body"].read()
            )
            return self.answer(reply, reply.saltgate)
        reply, buffers = None, {}
        for chunk in self.events(ask):
            event = json.loads(chunk["chunk"]["bytes"])
            reply = accumulate_event(event=event, current_snapshot=reply, json_bufs=buffers)
        assert event["amazon-bedrock-invocationMetrics"]["outputTokenCount"] == reply.usage.output_tokens
        return self.answer(reply, event["saltgate"])


class Converse:
    error = botocore.exceptions.ClientError

    def __init__(self, tenant, monkeypatch):
        self.api = tenant.bedrock(monkeypatch)

    def body(self, ask):
        def member(one):
            if isinstance(one, Call):
                return {"toolUse": {"toolUseId": one.id, "name": one.name, "input": one.arguments}}
            if isinstance(one, Result):
                content = one.content(member) if one.picture else [{"text": one.text}]
                return {"toolResult": {"toolUseId": one.id, "content": content}}
            if isinstance(one, Picture):
                return {"image": {"format": "png", "source": {"bytes": one.data}}}
            if isinstance(one, Tool):
                spec = {"name": one.name, "description": "A tool.", "strict": one.strict}
                return {"toolSpec": spec | {"inputSchema": {"json": one.schema}}}
            return {"text": one.text}

        def listed(blocks):
            members = []
            for one in blocks:
                members.append(member(one))
                if getattr(one, "ttl", None):
                    members.append({"cachePoint": {"type": "default", "ttl": one.ttl}})
            return members

        choice = {"auto": {"auto": {}}, "required": {"any": {}}}.get(
            ask.choice, {"tool": {"name": ask.choice}}
        )
        text_format = {"type": "json_schema", "structure": {"jsonSchema": {"schema": json.dumps(ask.schema)}}}
        return {
            "modelId": ask.model,
            "system": listed(ask.system),
            "messages": [{"role": role, "content": listed(blocks)} for role, blocks in ask.turns],
            "inferenceConfig": {"maxTokens": ask.max_tokens},
            "additionalModelRequestFields": ask.extra,
            **present(
                toolConfig=ask.tools and {"tools": listed(ask.tools), "toolChoice": choice},
                outputConfig=ask.schema and {"textFormat": text_format},
            ),
        }

    def events(self, ask):
        return self.api.converse_stream(**self.body(ask))["stream"]

    def ask(self, ask, stream):
        reply = self.gathered(list(self.events(ask))) if stream else self.api.converse(**self.body(ask))
        content, usage = reply["output"]["message"]["content"], reply["usage"]
        calls = [block["toolUse"] for block in content if "toolUse" in block]
        counts = [usage[f"{name}Tokens"] for name in ("input", "cacheReadInput", "cacheWriteInput", "output")]
        assert usage["totalTokens"] == sum(counts)
        return Answer(
            "".join(block.get("text", "") for block in content),
            "".join(
                block["reasoningContent"]["reasoningText"]["text"]
                for block in content
                if "reasoningContent" in block
            ),
            [(one["name"], one["input"]) for one in calls],
            STOPS.get(reply["stopReason"], reply["stopReason"]),
            *counts,
            reply["additionalModelResponseFields"]["saltgate"]["cost"],
            {one["ttl"]: one["inputTokens"] for one in usage["cacheDetails"]},
            [one["toolUseId"] for one in calls],
        )

    def gathered(self, events):
        """boto3 has no accumulator."""
        start, *middle, stop, metadata = events
        content, opened, deltas = [], {}, []
        for [(kind, event)] in (one.items() for one in middle):
            assert event["contentBlockIndex"] == len(content)
            if kind == "contentBlockStart":
                opened = event["start"]["toolUse"]
            elif kind == "contentBlockDelta":
                deltas.append(event["delta"])
            elif opened:
                arguments = "".join(delta["toolUse"]["input"] for delta in deltas)
                content.append({"toolUse": opened | {"input": json.loads(arguments)}})
            elif "text" in deltas[0]:
                content.append({"text": "".join(delta["text"] for delta in deltas)})
            else:
                text = "".join(delta["reasoningContent"].get("text", "") for delta in deltas)
                content.append({"reasoningContent": {"reasoningText": {"text": text}}})
            if kind == "contentBlockStop":
                opened, deltas = {}, []
        message = start["messageStart"] | {"content": content}
        return {"output": {"message": message}} | stop["messageStop"] | metadata["metadata"]


DIALECTS = [Chat, Responses, Messages, Converse, Invoke]
