"""Unknown input: what is binding is honoured or refused, and the rest is served and named."""

import json

import pytest

from tests.support.reciter import UPSTREAM, WEATHER
from tests.support.server import MODEL, bearer, events_of

HI = {"role": "user", "content": "Hi"}
IMAGES = {
    "/chat/completions": {"type": "image_url", "image_url": {"url": "x"}},
    "/responses": {"type": "input_image", "image_url": "x"},
    "/messages": {"type": "image", "source": {"type": "base64", "data": "x"}},
}
NOTE = "was left out here"


def send(customer, path, model=UPSTREAM, **fields):
    limit = {"max_output_tokens" if path.startswith("/responses") else "max_tokens": 1}
    if path == "/responses" and "messages" in fields:
        fields["input"] = fields.pop("messages")
    return customer.post(path, json={"model": model} | limit | fields)


def converse(customer, **body):
    body.setdefault("inferenceConfig", {"maxTokens": 1})
    return customer.server.http.post(
        f"/model/{UPSTREAM}/converse", json=body, headers=bearer(customer.secret)
    )


def ignored(response):
    assert response.status_code == 200, response.text
    is_stream = "event-stream" in response.headers["content-type"]
    body = events_of(response.text)[-1] if is_stream else response.json()
    return sorted(one["param"] for one in body["saltgate"].get("ignored", ()))


def sent(upstream):
    return [(one["role"], one["content"]) for one in upstream.calls[-1].body["messages"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", IMAGES)
def test_one_more_field_anywhere_is_named_and_changes_nothing(customer, path, stream):
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    newer = part | {"novel": 1, "cache_control": {"type": "ephemeral", "novel": [1]}, "empty": None}
    plain = send(customer, path, MODEL, messages=[HI | {"content": [part]}, HI], stream=stream)
    novel = send(
        customer,
        path,
        MODEL,
        messages=[HI | {"content": [newer], "novel": 1}, HI | {"novel": 2}],
        novel={"a": 1},
        stream=stream,
    )
    at = "input[0]" if path == "/responses" else "messages[0]"
    assert ignored(plain) == []
    assert ignored(novel) == [
        f"{at}.content[0].cache_control.novel",
        f"{at}.content[0].novel",
        f"{at}.novel",
        "novel",
    ]
    assert (
        len(
            {
                sum(one["tokens"][name] for name in ("uncached", "cache_read"))
                + sum(one["tokens"]["cache_write"].values())
                for one in customer.records()
            }
        )
        == 1
    )


def test_converse_and_completions_and_counting(customer, upstream):
    messages = [{"role": "user", "content": [{"text": "Hi", "novel": 1}]}]
    tools = {"tools": [{"systemTool": {"name": "x"}}, {"novelTool": {}}]}
    extra = {"additionalModelRequestFields": {"novel": 1}, "inferenceConfig": {"maxTokens": 1, "novel": 1}}
    assert ignored(converse(customer, messages=messages, toolConfig=tools, **extra)) == [
        "additionalModelRequestFields.novel",
        "inferenceConfig.novel",
        "messages[0].content[0].novel",
        "toolConfig.tools[0]",
        "toolConfig.tools[1]",
    ]
    assert "'inferenceConfig.topK'" in converse(customer, messages=messages, inferenceConfig={"topK": 5}).text
    assert ignored(customer.complete(novel=1)) == ["novel"]
    assert ignored(send(customer, "/messages/count_tokens", messages=[HI], novel=1)) == ["novel"]
    assert send(customer, "/messages/count_tokens", messages=[HI], documents=[1]).status_code == 400


def test_the_names_are_bounded_and_a_binding_field_is_found_among_any_number(customer):
    many = {f"novel{number}": 1 for number in range(5000)}
    assert len(ignored(customer.chat(**many))) == 64
    assert customer.chat(**many, best_of=2).json()["error"]["param"] == "best_of"


def test_a_replayed_reply_names_the_same(customer):
    assert [ignored(customer.chat({"idempotency-key": "k"}, novel=1)) for _ in range(2)] == [["novel"]] * 2


@pytest.mark.parametrize(
    ("path", "tool", "advice"),
    [
        ("/chat/completions", {"type": "web_search"}, {"verbosity": "low"}),
        (
            "/responses",
            {"type": "mcp", "name": 5, "tools": "any"},
            {"context_management": [{"type": "compaction"}]},
        ),
        ("/responses", {"type": "tool_search"}, {"include": ["reasoning.encrypted_content"]}),
        ("/messages", {"type": "bash_20250124", "name": "bash"}, {"mcp_servers": [{"url": "x"}]}),
    ],
)
def test_a_tool_that_is_only_offered_and_advice_are_left_out(customer, upstream, path, tool, advice):
    response = send(customer, path, messages=[HI], tools=[tool], **advice)
    assert ignored(response) == sorted(["tools[0]", *advice])
    assert (tool["type"] in json.dumps(response.json()["saltgate"]), "tools" in upstream.calls[0].body) == (
        True,
        False,
    )


@pytest.mark.parametrize("path", IMAGES)
def test_an_image_is_refused_in_the_turn_to_answer_and_left_out_of_an_earlier_one(customer, upstream, path):
    shown = {"role": "user", "content": [IMAGES[path]]}
    assert "no images" in send(customer, path, messages=[shown, HI]).json()["error"]["message"]
    assert (
        len(ignored(send(customer, path, messages=[shown, {"role": "assistant", "content": "A cat."}, HI])))
        == 1
    )
    assert NOTE in sent(upstream)[0][1]


def test_every_block_of_an_anthropic_history(customer, upstream):
    hosted = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": "any shape"},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": 1}},
        {"type": "compaction", "content": "So far."},
        {"type": "tool_use", "id": "c", "name": "weather", "input": {}, "caller": {"type": "direct"}},
    ]
    found = [
        IMAGES["/messages"],
        {
            "type": "document",
            "title": "T",
            "source": {"type": "text", "media_type": "text/plain", "data": "D"},
        },
        {"type": "search_result", "title": "U", "source": "S", "content": [{"type": "text", "text": "R"}]},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": found}
    messages = [HI, {"role": "assistant", "content": hosted}, {"role": "user", "content": [result]}]
    assert len(ignored(send(customer, "/messages", messages=messages))) == 5
    _, answer, (role, text) = sent(upstream)
    assert (answer, role, NOTE in text, text.split("\n")[1:]) == (
        ("assistant", "So far."),
        "tool",
        True,
        [*"TDUSR"],
    )


def test_every_block_of_a_converse_history(customer, upstream):
    said = [
        {"citationsContent": {"content": [{"text": "Cited."}]}},
        {"toolUse": {"toolUseId": "c", "name": "f", "input": {}}},
    ]
    found = [{"image": {}}, {"document": {"name": "N", "source": {"text": "D"}}}, {"novelBlock": {"a": 1}}]
    messages = [
        {"role": "user", "content": [{"guardContent": {"text": {"text": "Hi"}}}]},
        {"role": "assistant", "content": said},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": found}}]},
    ]
    assert len(ignored(converse(customer, messages=messages))) == 4
    *earlier, (_, text) = sent(upstream)
    assert (earlier, text.count(NOTE), "N\nD" in text) == ([("user", "Hi"), ("assistant", "Cited.")], 2, True)
    assert "no images" in converse(customer, messages=[{"role": "user", "content": [{"image": {}}]}]).text


def test_items_of_hosted_tools_in_a_responses_history(customer, upstream):
    items = [{"type": "web_search_call", "id": "w"}, {"type": "shell_call_output", "output": [{"text": 1}]}]
    assert ignored(send(customer, "/responses", input=[HI, *items, HI])) == ["input[1]", "input[2]"]
    assert sent(upstream) == [("user", "Hi")] * 2


@pytest.mark.parametrize(
    ("path", "call", "result"),
    [
        (
            "/responses",
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Fog"},
        ),
        (
            "/chat/completions",
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f"}}]},
            {"role": "tool", "tool_call_id": "c", "content": "Fog"},
        ),
        (
            "/messages",
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Fog"}]},
        ),
    ],
)
def test_text_after_a_call_is_the_same_turn(customer, upstream, path, call, result):
    send(customer, path, messages=[HI, call, {"role": "assistant", "content": "Wait."}, result])
    assert sent(upstream) == [("user", "Hi"), ("assistant", "Wait."), ("tool", "Fog")]


def test_a_tool_that_a_message_loads_is_offered_and_leaves_the_prefix_as_it_was(customer, upstream):
    search, weather = (
        {"name": "search", "input_schema": {}},
        {"name": "weather", "input_schema": WEATHER.schema},
    )
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "search", "input": {}}]}
    found = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [{"type": "tool_reference", "tool_name": "weather"}],
    }
    later = {
        "messages": [HI, call, {"role": "user", "content": [found]}],
        "tools": [search, weather | {"defer_loading": True}],
    }
    first = send(customer, "/messages", MODEL, messages=[HI], tools=[search]).json()["usage"]
    chosen = {"tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 60}
    second = send(customer, "/messages", MODEL, **later, **chosen).json()
    assert second["usage"]["cache_read_input_tokens"] > first["input_tokens"] - 32
    assert second["content"][0]["name"] == "weather"

    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}}
    addition = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": search | {"name": "new"}},
    }
    later["messages"].append({"role": "system", "content": [removal, addition]})
    assert ignored(send(customer, "/messages", **later)) == []
    assert [one["function"]["name"] for one in upstream.calls[0].body["tools"]] == ["weather", "new"]


@pytest.mark.parametrize("path", ["/messages", "/responses"])
def test_deferred_tools_that_are_all_sent_at_once_leave_the_prefix_too(customer, path):
    if path == "/messages":
        tools = [
            {"name": name, "input_schema": WEATHER.schema, "defer_loading": name != "s"} for name in "sab"
        ]
        found = {
            "type": "tool_result",
            "tool_use_id": "c",
            "content": [{"type": "tool_reference", "tool_name": "a"}],
        }
        call = {"type": "tool_use", "id": "c", "name": "s", "input": {}}
        later = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [found]}]
    else:
        tools = [
            {"type": "tool_search", "execution": "client"},
            *({"name": name, "defer_loading": True} for name in "ab"),
        ]
        later = [
            {"type": "tool_search_call", "call_id": "c", "arguments": {}},
            {"type": "tool_search_output", "call_id": "c", "tools": tools[1:2]},
        ]
    for messages in ([HI], [HI, *later]):
        assert ignored(send(customer, path, MODEL, messages=messages, tools=tools)) == []
    second, first = (one["tokens"] for one in customer.records())
    assert second["cache_read"] > first["uncached"] - 32


def test_tools_that_come_before_any_turn_are_listed_once(customer):
    tools, ask = [{"name": "f", "parameters": WEATHER.schema}], {"instructions": "Be brief."}
    ways = {"input": [HI], "tools": tools}, {"input": [{"type": "additional_tools", "tools": tools}, HI]}
    assert len({send(customer, "/responses/input_tokens", MODEL, **ask, **way).text for way in ways}) == 1


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/messages", {"thread": {"type": "continue"}}, "'thread'"),
        ("/messages", {"billing_policy": {"bill_to": "user_profile"}}, "'billing_policy'"),
        ("/chat/completions", {"structured_outputs": {"structural_tag": "x"}}, "structural_tag'"),
        ("/responses", {"messages": [HI, {"type": "input_text", "text": "2+2?"}]}, "'input[1].type'"),
    ],
)
def test_more_that_would_change_the_reply(customer, path, fields, param):
    response = send(customer, path, **{"messages": [HI]} | fields)
    assert (response.status_code, param in response.text) == (400, True)


def test_a_retry_that_reasons_otherwise_is_another_request(customer):
    assert [
        customer.chat({"idempotency-key": "k"}, reasoning_effort=one).status_code for one in ("low", "high")
    ] == [200, 422]


def test_truncation_drops_the_oldest_turns_that_do_not_fit(customer):
    turns = [{"role": role, "content": "x" * 300} for _ in range(5) for role in ("user", "assistant")]
    note = {"role": "developer", "content": "Be brief."}
    ask = {"input": [turns[0], note, *turns[1:], HI]}
    assert send(customer, "/responses", MODEL, **ask).json()["error"]["code"] == "context_length_exceeded"
    response = send(customer, "/responses", MODEL, **ask, truncation="auto")
    kept = send(customer, "/responses/input_tokens", MODEL, input=[note, *turns[4:], HI]).json()
    assert (ignored(response), response.json()["usage"]["input_tokens"]) == (["input"], kept["input_tokens"])
    assert ignored(send(customer, "/responses", MODEL, input="Hi", truncation="auto")) == []
    question = [HI | {"content": "x" * 3000}, note]
    assert send(customer, "/responses", MODEL, input=question, truncation="auto").status_code == 400


def test_a_truncated_loop_keeps_its_question_and_mostly_reads_the_cache(gateway):
    tenant, items = gateway.new_tenant(price={"implicit_ttl": "5m"}), [HI]
    for number in range(40):
        items += [{"role": "assistant", "content": f"{number:02} " * 20}]
        if number >= 28:
            assert ignored(send(tenant, "/responses", MODEL, input=items, truncation="auto")) == ["input"]
    tokens = [one["tokens"] for one in tenant.records()]
    assert sum(one["cache_read"] > 1000 for one in tokens) >= 8


def test_a_browser_may_call_the_api_and_nothing_else(gateway, customer):
    page = {"origin": "https://app.example"}
    asks = page | {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-any",
    }
    for path in ("/v1/messages", "/model/a/converse"):
        answer = gateway.http.options(path, headers=asks)
        assert (answer.status_code, answer.headers["access-control-allow-headers"]) == (
            204,
            "authorization,x-any",
        )
    for answer in (
        customer.chat(page),
        customer.chat(page, stream=True),
        gateway.http.get("/v1/models", headers=page),
    ):
        assert (
            answer.headers["access-control-allow-origin"]
            == answer.headers["access-control-expose-headers"]
            == "*"
        )
    for path in ("/console", "/console/playground/chat", "/admin/v1/tenants", "/metrics"):
        for answer in (gateway.http.options(path, headers=asks), gateway.http.get(path, headers=page)):
            assert [name for name in answer.headers if name.startswith("access-control")] == []
    assert gateway.http.get("/").headers["location"] == "/console"
