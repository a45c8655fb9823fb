"""What each kind of server is sent, and how tenants are kept apart on it."""

import asyncio
import uuid

import pytest

from harness.programs import wait_for
from saltgate.billing.models.upstreams import UpstreamConfig
from saltgate.engine.text.chat import Chat, Tool
from saltgate.gateway.backends.upstream.client import UpstreamClient
from saltgate.gateway.backends.upstream.isolation import tagged
from saltgate.gateway.backends.upstream.kinds import KINDS
from saltgate.gateway.backends.upstream.monitor import UpstreamMonitor
from saltgate.gateway.backends.upstream.profile import ServerProfile
from tests.support.server import code_of
from tests.support.upstream import Whole, billed, like_vllm, listing

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
ALWAYS = ("model", "messages", "stream", "stream_options", "cache_salt", "max_tokens", "timings_per_token")


def cached(response):
    return response.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def ignored(response):
    return [one["param"] for one in response.raise_for_status().json()["saltgate"].get("ignored", ())]


def test_the_probe_finds_what_each_does_with_salts(front, servers):
    found = {line["upstream"]: line["found"] for line in front.logged("upstream probed")}
    by_salt = {name for name, text in found.items() if text.endswith("by cache_salt")}
    assert by_salt == {"vllm", "mistral", "sglang", "salted", "told"}
    assert {name for name, text in found.items() if "by a tag" not in text} - by_salt == {"trusted"}
    assert [len(servers[name].probes) for name in ("told", "llama.cpp", "vllm")] == [3, 3, 12]


@pytest.mark.parametrize(
    "model", ["vllm", "old vllm", "llama.cpp", "mistaken", "ollama", "salted", "shared", "strict"]
)
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["plain", "with tools"])
def test_a_tenant_reads_its_own_prompt_and_never_anothers(new_customer, model, tools):
    secret, other = ([{"role": "user", "content": uuid.uuid4().hex * 20}] for _ in range(2))
    victim, prober = new_customer(model), new_customer(model)
    victim.chat(model=model, messages=secret, tools=tools)
    assert cached(victim.chat(model=model, messages=secret, tools=tools)) > 640
    # The template's first tokens are the same for all, and a few of two tags may be.
    assert cached(prober.chat(model=model, messages=secret, tools=tools)) <= (0 if tools else 48)
    assert cached(victim.chat(model=model, messages=other, tools=tools, cache_salt="x")) <= (
        0 if tools else 48
    )


def test_a_tag_comes_before_whatever_a_template_puts_first():
    turns = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    tools = [Tool(name, None, {}, False, "") for name in "fg"]
    chat = tagged(Chat(turns, tools=tools), b"salt")
    tag = chat.messages[0]["content"]
    assert [one["content"] for one in chat.messages] == [tag, f"{tag}\nx", "x", "x"]
    assert [one.description for one in chat.tools] == [tag, None]
    systems = tagged(Chat([{"role": "system", "content": "x"}] * 2), b"salt").messages
    assert [one["content"] for one in systems] == [f"{tag}\nx"] * 2
    assert tagged(Chat(turns[:1]), b"salt").messages[1:] == turns[:1]
    assert tagged(Chat(turns[:1]), b"other").messages[0]["content"] != tag


def test_a_plain_prompt_is_sent_unchanged_or_not_at_all(new_customer, servers):
    for model in ("old vllm", "older vllm", "balanced", "shared", "silent", "ollama"):
        response = new_customer(model).complete(model=model)
        assert (code_of(response), servers[model].calls) == ((400, "unsupported_parameter"), [])
        assert "cache_isolation" in response.text
    for model, reads in (("llama.cpp", False), ("trusted", True), ("salted", True)):
        tenant = new_customer(model)
        assert [bool(cached(tenant.complete(model=model))) for _ in range(2)][1] == reads
        body = servers[model].calls[0].body
        assert (body["prompt"], body.get("cache_prompt", True), "id_slot" in body) == ("Hi", reads, not reads)


@pytest.mark.parametrize(
    ("model", "fields", "sent"),
    [
        ("vllm", {}, {}),
        ("vllm", {"presence_penalty": 0, "bad_words": ["x"]}, ...),
        ("vllm", {"reasoning_effort": "low"}, ...),
        ("mistral", {"reasoning_effort": "high"}, ...),
        ("vllm", {"chat_template_kwargs": {"thinking": True, "preserve_thinking": True}}, ...),
        ("vllm", {"structured_outputs": {"regex": "a+"}}, ...),
        ("vllm", {"guided_choice": ["a"]}, {"guided_choice": ["a"], "structured_outputs": {"choice": ["a"]}}),
        (
            "vllm",
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"thinking_token_budget": 9, "chat_template_kwargs": {"enable_thinking": True}},
        ),
        ("mistral", {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ("vllm", {"include_stop_str_in_output": True, "priority": -5}, {"include_stop_str_in_output": True}),
        ("told", {"top_a": 0.5, "vllm_xargs": {"a": 1}}, ...),
        ("sglang", {"guided_choice": ["a.", "b"], "top_k": 0}, {"regex": r"(a\.|b)", "top_k": -1}),
        (
            "llama.cpp",
            {"repetition_penalty": 1.5, "typical_p": 0.5},
            {"repeat_penalty": 1.5, "typical_p": 0.5},
        ),
        (
            "llama.cpp",
            {"reasoning": {"effort": "low", "max_tokens": 5}},
            {
                "reasoning_effort": "low",
                "chat_template_kwargs": {"reasoning_effort": "low"},
                "thinking_budget_tokens": 5,
            },
        ),
        ("ollama", {"top_k": -1, "repetition_penalty": 1}, {}),
    ],
)
def test_what_the_caller_set_is_sent_in_the_servers_words_and_nothing_else(
    new_customer, servers, model, fields, sent
):
    new_customer(model).chat(model=model, **fields).raise_for_status()
    [call] = servers[model].calls
    assert {name: value for name, value in call.body.items() if name not in ALWAYS} == (
        fields if sent is ... else sent
    )


@pytest.mark.parametrize(
    ("model", "fields", "param"),
    [
        ("vllm", {"typical_p": 0.5}, "typical_p"),
        ("told", {"include_stop_str_in_output": True}, "include_stop_str_in_output"),
        ("llama.cpp", {"bad_words": ["x"]}, "bad_words"),
        ("llama.cpp", {"mirostat": 7}, "mirostat"),
        ("llama.cpp", {"guided_grammar": "root ::= <[200]>"}, "guided_grammar"),
        ("llama.cpp", {"chat_template_kwargs": {"date": "1\n\n["}}, "chat_template_kwargs.date"),
        ("llama.cpp", {"guided_regex": "a+"}, "guided_regex"),
        ("llama.cpp", {"chat_template_kwargs": {"messages": HI}}, "chat_template_kwargs.messages"),
        ("mistral", {"chat_template_kwargs": {"thinking": True}}, "chat_template_kwargs"),
        ("ollama", {"n": 2}, "n"),
        ("ollama", {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
    ],
)
def test_what_a_server_would_ignore_is_refused_by_name(new_customer, servers, model, fields, param):
    response = new_customer(model).chat(model=model, **fields)
    assert (response.status_code, response.json()["error"]["param"], servers[model].calls) == (400, param, [])


def test_a_server_that_refuses_unknown_fields_and_takes_no_tools_name(new_customer, servers):
    named = {"type": "function", "function": {"name": "g"}}
    history = [*HI, {"role": "assistant", "content": "Yes?", "reasoning_content": "Hm."}, *HI]
    thinking = {"type": "enabled", "budget_tokens": 9}
    tenant = new_customer("strict")
    tenant.chat(model="strict", messages=history, tools=TOOLS, tool_choice=named).raise_for_status()
    [call] = servers["strict"].calls
    assert (call.body["max_completion_tokens"], call.body["tool_choice"]) == (4, "required")
    assert [tool["function"]["name"] for tool in call.body["tools"]] == ["g"]
    assert call.body["messages"][2] == {"role": "assistant", "content": "Yes?"}
    body = {
        "model": "strict",
        "max_tokens": 9,
        "messages": HI,
        "thinking": thinking,
        "output_config": {"effort": "high"},
    }
    assert sorted(ignored(tenant.post("/messages", json=body))) == [
        "output_config.effort",
        "thinking.budget_tokens",
    ]
    assert code_of(tenant.chat(model="strict", top_k=5)) == (400, "invalid_value")


def test_a_conversation_is_reshaped_only_for_a_template_that_refuses_it(new_customer, servers):
    roles = ["system", "developer", "user", "system", "user"]
    for model, sent in (("mistral", ["system", "user"]), ("vllm", ["system", "system", *roles[2:]])):
        messages = [{"role": role, "content": "x"} for role in roles]
        new_customer(model).chat(model=model, messages=messages).raise_for_status()
        assert [one["role"] for one in servers[model].calls[0].body["messages"]] == sent


def test_a_calls_results_follow_it_and_its_arguments_are_json(new_customer, servers):
    call = {"id": "c", "function": {"name": "f", "arguments": '{"cut'}}
    result = {"role": "tool", "tool_call_id": "c", "content": "x"}
    new_customer("vllm").chat(
        model="vllm", messages=[*HI, {"role": "assistant", "tool_calls": [call]}, *HI, result]
    )
    sent = servers["vllm"].calls[0].body["messages"]
    assert [one["role"] for one in sent] == ["user", "assistant", "tool", "user"]
    assert sent[1]["tool_calls"][0]["function"]["arguments"] == r'{"arguments":"{\"cut"}'


def test_sglangs_warm_up_for_several_choices_is_no_cache_read(new_customer, servers):
    usage = {"prompt_tokens": 100, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 99}}
    servers["sglang"].script = lambda call: [*list(like_vllm(call))[:-1], {"choices": [], "usage": usage}]
    (tenant := new_customer("sglang")).chat(model="sglang", n=2, max_tokens=1)
    assert billed(tenant) == ("completed", 100, 0, 2, False)


@pytest.mark.parametrize(("real_tokens", "limits"), [(2000, [29_499]), (3000, [29_499, None])])
def test_max_tokens_is_lowered_for_messages_without_a_tokenizer(new_customer, servers, real_tokens, limits):
    def script(call):
        if real_tokens + call.body.get("max_tokens", 1) > 32_000:
            return Whole(400, {"message": "This model's maximum context length is 32000 tokens."})
        return [call.piece("a", "stop")]

    servers["vllm"].script = script
    body = {"model": "vllm", "max_tokens": 32_000, "messages": [{"role": "user", "content": "x" * 10_000}]}
    assert new_customer("vllm").post("/messages", json=body).json()["stop_reason"] == "end_turn"
    assert [call.body.get("max_tokens") for call in servers["vllm"].calls] == limits


def test_a_prompt_that_the_server_would_cut_in_silence_is_too_long(new_customer):
    response = new_customer("ollama").chat(model="ollama", messages=[{"role": "user", "content": "x" * 5000}])
    assert code_of(response) == (400, "context_length_exceeded")


@pytest.mark.parametrize("has_running_usage", [True, False])
def test_stop_strings_past_the_servers_limit_are_matched_here(new_customer, servers, has_running_usage):
    def script(call):
        for count, text in enumerate(["one <", "19", "> two", " three", " four"], 1):
            yield call.piece(text) | ({"usage": call.usage(count)} if has_running_usage else {})
        yield {
            "usage": {
                "prompt_tokens": 90,
                "cached_tokens": 80,
                "completion_tokens": 5,
                "reasoning_tokens": 100,
            }
        }

    servers["vllm"].script, tenant = script, new_customer("vllm")
    [choice] = tenant.chat(model="vllm", max_tokens=3000, stop=[f"<{n}>" for n in range(20)]).json()[
        "choices"
    ]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one ", "stop")
    assert (len(servers["vllm"].calls[0].body["stop"]), billed(tenant)) == (
        4,
        ("completed", 10, 80, 103, False),
    )


def test_an_empty_prompt_is_refused(new_customer):
    assert code_of(new_customer("llama.cpp").complete(model="llama.cpp", prompt="")) == (400, "invalid_value")


def test_until_a_probe_ends_only_the_operators_word_for_salts_is_believed():
    def assumed(name, **table):
        profile = ServerProfile.assumed(UpstreamConfig("http://a", "m", **table), KINDS[name])
        return profile.isolation, "cache_salt" in profile.own_fields("s")

    assert (assumed("vllm"), assumed("other")) == (("tag", True), ("tag", False))
    assert assumed("vllm", kind="vllm") == assumed("other", cache_isolation="salt") == ("salt", True)


async def test_a_server_is_probed_though_it_lists_no_models_and_again_after_an_outage(upstream):
    upstream.models = Whole(403, {})
    config = UpstreamConfig(upstream.url, "remote/name")
    async with UpstreamClient(config) as client:
        watching = asyncio.create_task((monitor := UpstreamMonitor("a", config, client)).run())
        assert ((await monitor.best_profile()).is_probed, monitor.is_up) == (True, False)
        upstream.models, upstream.probes = listing("somebody"), []
        await asyncio.to_thread(wait_for, lambda: upstream.probes)
        watching.cancel()


def test_an_echo_with_no_tokens_is_passed_on(new_customer, servers):
    logprobs = {"tokens": ["H", "i"], "token_logprobs": [None, -1.0], "top_logprobs": [None, {"i": -1.0}]}
    servers["vllm"].script = lambda call: [
        call.piece("Hi", "length", logprobs=logprobs) | {"usage": call.usage(1)}
    ]
    reply = (
        (tenant := new_customer("vllm")).complete(model="vllm", echo=True, logprobs=1, max_tokens=0).json()
    )
    assert (reply["choices"][0]["text"], reply["choices"][0]["logprobs"]) == (
        "Hi",
        logprobs | {"text_offset": [0, 1]},
    )
    assert (servers["vllm"].calls[0].body["max_tokens"], billed(tenant)) == (0, ("completed", 2, 0, 0, False))


def test_no_list_may_pass_a_field_that_gets_past_the_bill(run, tmp_path):
    (tmp_path / "saltgate.toml").write_text(
        '[upstreams.a]\nurl = "http://127.0.0.1:1"\npass_fields = ["n_predict"]'
    )
    assert "pass_fields cannot have 'n_predict'" in run("serve").output
