"""Code that a tenant can paste, with this server's address and one of its models."""

import json
import shlex
from typing import NamedTuple

from saltgate.admin_ui.access import EVERYONE
from saltgate.admin_ui.visit import Page, Visit, view

_QUESTION = "Why is the sea salty?"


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
    snippets = _snippets(origin, model) if model else []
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
        Snippet(
            "curl",
            f"""curl {shlex.quote(f"{origin}/v1/chat/completions")} \\
  -H "Authorization: Bearer $SALTGATE_API_KEY" \\
  -H "Content-Type: application/json" \\
  -d {shlex.quote(body)}""",
        ),
    ]
