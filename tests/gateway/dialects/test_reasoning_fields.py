"""Each dialect's budget, effort and template options reach the model."""

import pytest

from harness.checkpoints import write_tokenizer
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.dialects.anthropic.call import MessagesCall
from saltgate.gateway.dialects.openai.chat import ChatCall
from tests.support.prompts import tokenize
from tests.support.reciter import RECITER
from tests.support.server import bearer

HI = {"model": RECITER, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 50}
TEMPLATE = """{% if reasoning_effort == "max" %}{{ raise_exception("no such effort") }}{% endif -%}
{{ messages[0].content }} {{ reasoning_effort }}/{{ enable_thinking }}/
{{- thinking }}/{{ preserve_thinking }}"""


@pytest.mark.parametrize(
    ("dialect", "fields", "prompt", "ignored"),
    [
        (ChatCall, {}, "///", []),
        (ChatCall, {"reasoning_effort": "low"}, "low/True//", []),
        (ChatCall, {"reasoning": {"effort": "none"}}, "none/False//", []),
        (ChatCall, {"reasoning_effort": "max"}, "/True//", ["reasoning_effort"]),
        (MessagesCall, {"output_config": {"effort": "high"}}, "high///", []),
        (
            ChatCall,
            {"chat_template_kwargs": {"thinking": True, "preserve_thinking": False}},
            "//True/False",
            [],
        ),
        (
            ChatCall,
            {"chat_template_kwargs": {"enable_thinking": "false"}, "reasoning_effort": "low"},
            "low/False//",
            [],
        ),
        (ChatCall, {"chat_template_kwargs": {"thinking": "<|end|>"}}, "//<|end|>/", []),
        (
            ChatCall,
            {"chat_template_kwargs": {"messages": [], "x": 1}},
            "///",
            ["chat_template_kwargs.messages", "chat_template_kwargs.x"],
        ),
    ],
)
def test_what_reaches_the_template(tmp_path, dialect, fields, prompt, ignored):
    tokenizer = Tokenizer(Checkpoint(write_tokenizer(tmp_path, template=TEMPLATE)))
    call = dialect.parse(HI | fields)
    [conversation] = (call.to_request() if dialect is ChatCall else call.to_request("/v1/messages")).prompts
    rendered = tokenize(conversation, tokenizer, 100)
    assert (bytes(rendered.token_ids.tolist()).decode(), [one.param for one in rendered.ignored]) == (
        f"Hi {prompt}",
        ignored,
    )


def test_reasoning_ends_at_the_budget_in_each_dialect(customer):
    thinking = {"type": "enabled", "budget_tokens": 0}
    converse = {
        "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
        "additionalModelRequestFields": {"thinking": thinking},
    }
    responses = [
        customer.chat(**HI, thinking_token_budget=0),
        customer.post("/responses", json={"model": RECITER, "input": "Hi", "reasoning": {"max_tokens": 0}}),
        customer.post("/messages", json=HI | {"thinking": thinking}),
        customer.server.http.post(
            f"/model/{RECITER}/converse", json=converse, headers=bearer(customer.secret)
        ),
    ]
    assert [("Two cities" in one.text, "Let me look" in one.text) for one in responses] == [(False, True)] * 4
    assert "Two cities" in customer.chat(**HI, thinking_token_budget=-1).text
