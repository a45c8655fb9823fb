"""Code that a tenant can paste, with this server's address and one of its models."""

import json
import shlex
from typing import NamedTuple

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.visit import Page, Visit, view
from saltgate.billing.prices.offers import ModelKind

_QUESTION = "Why is the sea salty?"
_DOCUMENTS = ["Tides follow the moon.", "Rivers carry salt from rocks to the sea."]
_LEAST_CONTEXT_FOR_AGENTS = 32_000


class Snippet(NamedTuple):
    title: str
    code: str
    note: str = ""


@view("/connect", EVERYONE)
async def show_snippets(visit: Visit) -> Page:
    assert visit.signed_in
    models = visit.models_for(tenant) if (tenant := visit.signed_in.tenant) else visit.gateway.models
    model = visit.chosen("model", models) or next(iter(models), None)
    origin = visit.browser.origin
    contexts = {one.name: one.context_tokens for one in visit.gateway.model_health()}
    snippets = []
    if model and (kind := visit.gateway.kinds.get(model, "generation")) != "generation":
        snippets = _encoder_snippets(origin, model, kind)
    elif model:
        snippets = [*_snippets(origin, model), *agent_snippets(origin, model, contexts[model])]
    return visit.show("snippets.html", models=models, origin=origin, snippets=snippets)


def _snippets(origin: str, model: str) -> list[Snippet]:
    name, question = json.dumps(model, ensure_ascii=False), json.dumps(_QUESTION)
    body = json.dumps(
        {"model": model, "messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 100}
    )
    return [
        Snippet(
            "OpenAI, Python",
            f"""import os
from openai import OpenAI

client = OpenAI(base_url="{origin}/v1", api_key=os.environ["SALTGATE_API_KEY"])
reply = client.chat.completions.create(
    model={name},
    messages=[{{"role": "user", "content": {question}}}],
    max_tokens=100,
)
print(reply.choices[0].message.content)""",
        ),
        Snippet(
            "OpenAI, JavaScript",
            f"""import OpenAI from "openai";

const client = new OpenAI({{ baseURL: "{origin}/v1", apiKey: process.env.SALTGATE_API_KEY }});
const reply = await client.responses.create({{
  model: {name},
  input: {question},
  max_output_tokens: 100,
}});
console.log(reply.output_text);""",
        ),
        Snippet(
            "Anthropic, Python",
            f"""import os
from anthropic import Anthropic

client = Anthropic(base_url="{origin}", api_key=os.environ["SALTGATE_API_KEY"])
reply = client.messages.create(
    model={name},
    messages=[{{"role": "user", "content": {question}}}],
    max_tokens=100,
)
print(reply.content[0].text)""",
        ),
        Snippet(
            "Bedrock, Python",
            f"""import os
import boto3

os.environ["AWS_BEARER_TOKEN_BEDROCK"] = os.environ["SALTGATE_API_KEY"]
client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url="{origin}")
reply = client.converse(
    modelId={name},
    messages=[{{"role": "user", "content": [{{"text": {question}}}]}}],
    inferenceConfig={{"maxTokens": 100}},
)
print(reply["output"]["message"]["content"][0]["text"])""",
            ""
            if origin.startswith("https:")
            else "boto3 sends a key only over HTTPS, which this address does not use.",
        ),
        _curl(f"{origin}/v1/chat/completions", body),
    ]


def _encoder_snippets(origin: str, model: str, kind: ModelKind) -> list[Snippet]:
    name, question = json.dumps(model, ensure_ascii=False), json.dumps(_QUESTION)
    if kind == "embedding":
        code = f"""import os
from openai import OpenAI

client = OpenAI(base_url="{origin}/v1", api_key=os.environ["SALTGATE_API_KEY"])
reply = client.embeddings.create(model={name}, input=[{question}])
print(reply.data[0].embedding)"""
        body = json.dumps({"model": model, "input": [_QUESTION]})
        return [Snippet("OpenAI, Python", code), _curl(f"{origin}/v1/embeddings", body)]
    code = f"""import os
from cohere import ClientV2

client = ClientV2(os.environ["SALTGATE_API_KEY"], base_url="{origin}")
documents = {json.dumps(_DOCUMENTS)}
reply = client.rerank(model={name}, query={question}, documents=documents)
print(documents[reply.results[0].index])"""
    body = json.dumps({"model": model, "query": _QUESTION, "documents": _DOCUMENTS})
    return [Snippet("Cohere, Python", code), _curl(f"{origin}/v1/rerank", body)]


def _curl(url: str, body: str) -> Snippet:
    return Snippet(
        "curl",
        f"""curl {shlex.quote(url)} \\
  -H "Authorization: Bearer $SALTGATE_API_KEY" \\
  -H "Content-Type: application/json" \\
  -d {shlex.quote(body)}""",
    )


def agent_snippets(origin: str, model: str, context: int | None) -> list[Snippet]:
    """A command that starts each coding agent. It is told the `context`, so that it compacts in time."""
    needs = f"An agent's own prompt takes up to 15,000 tokens, and this model's context has {context or 0:,}."
    note = needs if context and context < _LEAST_CONTEXT_FOR_AGENTS else ""
    return [
        Snippet(title, " \\\n  ".join(command(origin, model, context)), note)
        for title, command in (("Codex CLI", _codex), ("Claude Code", _claude_code), ("opencode", _opencode))
    ]


def _codex(origin: str, model: str, context: int | None) -> list[str]:
    provider = f'{{name="Saltgate", base_url={json.dumps(f"{origin}/v1")}, env_key="SALTGATE_API_KEY"}}'
    return [
        f"codex --model {shlex.quote(model)} -c model_provider=saltgate",
        f"-c {shlex.quote(f'model_providers.saltgate={provider}')}",
        *([f"-c model_context_window={context}"] if context else []),
    ]


def _claude_code(origin: str, model: str, context: int | None) -> list[str]:
    return [
        f'ANTHROPIC_BASE_URL={shlex.quote(origin)} ANTHROPIC_AUTH_TOKEN="$SALTGATE_API_KEY"',
        f"ANTHROPIC_MODEL={shlex.quote(model)}",
        *(f"ANTHROPIC_DEFAULT_{size}_MODEL={shlex.quote(model)}" for size in ("OPUS", "SONNET", "HAIKU")),
        *([f"CLAUDE_CODE_MAX_CONTEXT_TOKENS={context}"] if context else []),
        "claude",
    ]


def _opencode(origin: str, model: str, context: int | None) -> list[str]:
    limit = {"limit": {"context": context, "output": min(context // 4, 32_000)}} if context else {}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{origin}/v1", "apiKey": "{env:SALTGATE_API_KEY}"},
        "models": {model: limit},
    }
    config = json.dumps({"model": f"saltgate/{model}", "provider": {"saltgate": provider}}, indent=2)
    return [f"OPENCODE_CONFIG_CONTENT={shlex.quote(config)}", "opencode"]
