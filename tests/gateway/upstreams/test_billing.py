import json
import ssl
import threading
import time
from functools import partial

import openai
import pytest

from harness.programs import free_port, wait_for, write_certificate
from tests.support.server import MODEL, Server, code_of, events_of, serve_upstream
from tests.support.upstream import Unframed, Whole, billed, like_vllm, running_upstream

COUNTED = "with a tokenizer"


@pytest.fixture(scope="module")
def gateway(_upstream, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "saltgate.toml").write_text(f"""
        [upstreams."{MODEL}"]
        api_key = "upstream-secret"
        model = "remote/name"
        [upstreams."{COUNTED}"]
        url = "{_upstream.url}/"
        tokenizer = "{tiny_model}"
    """)
    _upstream.reset()
    with serve_upstream(folder, _upstream) as server:
        yield server
        assert "Traceback" not in server.output
        assert "upstream-secret" not in server.output


@pytest.fixture
def tenant(gateway, upstream):
    return gateway.new_tenant()


def test_no_engine_starts_and_the_context_length_is_the_upstreams(gateway, tenant):
    assert gateway.children("saltgate.engine.process") == []
    assert [(model.id, model.max_model_len) for model in tenant.sdk.models.list()] == [
        (MODEL, 4096),
        (COUNTED, None),
    ]


def test_what_the_upstream_is_sent(gateway, tenant, upstream):
    parent = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "cookie": "a=b"}
    tenant.chat(parent, temperature=0, top_k=5, logit_bias={7: 1}, stop="x", user="someone")
    tenant.complete(prompt=[1, 2, 3], cache_salt="mine")
    tenant.with_new_key().chat()
    gateway.new_tenant().chat()
    chat, completion, *_ = upstream.calls
    salts = [call.body.pop("cache_salt") for call in upstream.calls]
    assert (salts[2], len(set(salts)), len(salts[0])) == (salts[0], 3, 64)
    assert (chat.path, completion.path, completion.body["prompt"]) == (
        "/v1/chat/completions",
        "/v1/completions",
        [1, 2, 3],
    )
    assert chat.body == {
        "model": "remote/name",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 4,
        "temperature": 0,
        "top_k": 5,
        "logit_bias": {"7": 1},
        "stop": ["x"],
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    assert (chat.headers["authorization"], chat.headers["traceparent"]) == (
        "Bearer upstream-secret",
        parent["traceparent"],
    )
    assert "cookie" not in chat.headers
    assert (chat.headers["x-request-id"], chat.headers["user-agent"][:9]) == (
        tenant.records()[-1]["id"],
        "saltgate/",
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "complete"])
@pytest.mark.parametrize("form", ["chunked", "until it closes", "byte by byte", "whole"])
def test_its_final_usage_governs(tenant, upstream, route, stream, form):
    usage = {"prompt_tokens": 1000, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 896}}

    def script(call):
        if form == "whole":
            choice = {"message": {"content": "sält"}, "text": "sält", "finish_reason": "stop"}
            return Whole(200, {"choices": [choice], "usage": usage})
        events = [call.piece("sä"), call.piece("lt", "stop"), {"choices": [], "usage": usage}]
        if form != "byte by byte":
            return events
        text = "".join(f": ping\r\n\r\ndata:{json.dumps(one, ensure_ascii=False)}\r\n\r\n" for one in events)
        return [bytes([byte]) for byte in text.encode()]

    upstream.script, upstream.chunked = script, form != "until it closes"
    response = getattr(tenant, route)(stream=stream)
    parts = events_of(response.text) if stream else [response.json()]
    choices = [one.get("delta") or one.get("message") or one for part in parts for one in part["choices"]]
    assert "".join(choice.get("content") or choice.get("text", "") for choice in choices) == "sält"
    assert (parts[-1]["saltgate"]["cost"], parts[-1]["model"]) == ("0.0002436", MODEL)
    assert billed(tenant) == ("completed", 104, 896, 10, False)


def test_several_prompts_and_choices(tenant):
    reply = tenant.sdk.completions.create(model=MODEL, prompt=["a", "bc"], n=2, max_tokens=600)
    assert [(choice.index, choice.text) for choice in reply.choices] == [
        (index, "a" * 600) for index in range(4)
    ]
    assert billed(tenant) == ("completed", 3, 0, 2400, False)


def test_logprobs_pass_through(tenant, upstream):
    token = {"token": "a", "logprob": -0.5, "bytes": [97]}
    chat = {"content": [token | {"top_logprobs": [token]}]}
    completion = {
        "tokens": ["a"],
        "token_logprobs": [-0.5],
        "top_logprobs": [{"a": -0.5}],
        "text_offset": [0],
    }
    upstream.script = lambda call: [
        call.piece("a", "stop", logprobs=chat if "messages" in call.body else completion)
    ]
    assert tenant.chat(logprobs=True, top_logprobs=1).json()["choices"][0]["logprobs"] == chat | {
        "refusal": None
    }
    assert tenant.complete(logprobs=1).json()["choices"][0]["logprobs"] == completion
    assert [(call.body["logprobs"], call.body.get("top_logprobs")) for call in upstream.calls] == [
        (True, 1),
        (1, None),
    ]


@pytest.mark.parametrize(
    ("model", "running_usage", "expected"),
    [(MODEL, True, (40, 0, 10, False)), (COUNTED, False, (40, 0, 5, True)), (MODEL, False, (10, 0, 5, True))],
)
def test_a_client_that_leaves_stops_the_upstream_and_pays_for_what_came(
    tenant, upstream, model, running_usage, expected
):
    def script(call):
        events = like_vllm(call, running_usage=running_usage, tokens_an_event=2)
        yield from (next(events) for _ in range(5))
        for _ in range(3000):
            time.sleep(0.01)
            yield b": still here\n\n"

    upstream.script = script
    with tenant.stream(model=model, prompt="x" * 40, max_tokens=500) as response:
        text, lines = "", response.iter_lines()
        while len(text) < 10:
            text += "".join(event["choices"][0]["text"] for event in events_of(next(lines)))
    assert upstream.calls[0].ended.wait(10)
    assert billed(tenant) == ("cancelled", *expected)


@pytest.mark.parametrize("usage", [None, {}, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_a_reply_whose_usage_never_comes_is_counted_by_us(tenant, upstream, usage):
    pieces = [["a"], ["b"], ["", "stop"]]
    upstream.script = lambda call: [call.piece(*piece) | {"usage": usage} for piece in pieces]
    assert tenant.complete(prompt="x" * 9).json()["usage"]["total_tokens"] == 5
    assert billed(tenant) == ("completed", 3, 0, 2, True)


def test_an_answer_that_stays_open_after_the_reply_is_not_waited_for(tenant, upstream):
    done = threading.Event()

    def script(call):
        yield from like_vllm(call)
        done.wait(120)

    upstream.script = script
    assert tenant.complete().json()["usage"]["completion_tokens"] == 4
    done.set()


def test_a_stream_that_just_closes_is_a_failure(tenant, upstream):
    upstream.script, upstream.chunked = cut_off, False
    assert code_of(tenant.chat()) == (502, "upstream_failed")


def only(call, output):
    return {"choices": [], "usage": call.usage(output)}


@pytest.mark.parametrize(
    "script",
    [
        lambda call: list(like_vllm(call))[:-1],
        lambda call: [call.piece("a"), only(call, 8)],
        lambda call: [call.piece("a"), only(call, 8), call.piece("", "stop"), call.piece("", "stop", 1)],
        lambda call: [call.piece("a", "stop"), call.piece("a", "stop", 1) | {"usage": call.usage(8)}],
    ],
    ids=[
        "running usage only",
        "no finish reason and no n",
        "usage before the end",
        "total with the last choice",
    ],
)
def test_all_that_was_delivered_is_billed_however_usage_is_reported(tenant, upstream, script):
    upstream.script = script
    assert len(tenant.complete(n=2).json()["choices"]) == 2
    assert billed(tenant) == ("completed", 2, 0, 8, False)


def test_a_prompt_that_is_refused_gives_away_nothing_of_the_others(tenant, upstream):
    def script(call):
        if call.body["prompt"] == "good":
            return like_vllm(call)
        wait_for(lambda: any(other.ended.is_set() for other in upstream.calls))
        return Whole(400, {})

    upstream.script = script
    assert tenant.complete(prompt=["good", "bad"], stream=True).status_code == 400


def cut_off(call):
    yield call.piece("a")
    raise ConnectionError


def broken_chunk(call):
    yield call.piece("a")
    time.sleep(0.1)
    yield Unframed(b"private\r\n\r\n")


@pytest.mark.parametrize(
    "script",
    [
        cut_off,
        broken_chunk,
        lambda _: [],
        lambda call: [call.piece("a"), {"error": {"message": "on A private question, it failed"}}],
        lambda call: [call.piece("a"), b"data: {private\n\n"],
        lambda call: [call.piece("a", "abort")],
        lambda call: [call.piece("a") | {"usage": call.usage(-1)}],
        lambda _: Whole(500, {"message": "on 'private'"}),
        lambda _: Whole(401, {}),
        lambda _: Whole(307, {}),
    ],
    ids=range(10),
)
def test_a_failure_raises_in_the_sdk_costs_nothing_and_leaves_its_key_free(gateway, tenant, upstream, script):
    upstream.script, key = script, {"idempotency-key": "k"}
    chat = {"model": MODEL, "messages": [{"role": "user", "content": "A private question"}], "max_tokens": 4}
    with pytest.raises(openai.APIError, match="costs nothing"):
        list(tenant.sdk.chat.completions.create(**chat, stream=True, extra_headers=key))
    assert billed(tenant) == ("failed", 0, 0, 0, False)
    assert "private" not in gateway.output
    upstream.script = like_vllm
    assert tenant.chat(key).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_its_refusals_reach_the_client(tenant, upstream, stream):
    upstream.script = lambda _: Whole(400, {"error": {"message": "too long"}})
    response = tenant.chat(stream=stream)
    assert (response.status_code, response.json()["error"]["message"][-8:]) == (400, "too long")
    upstream.script = lambda _: Whole(429, {})
    assert (tenant.chat(stream=stream).headers["retry-after"], tenant.balance()) == ("2", "0")


ONE_A_TOKEN = {"input": "0", "cache_read": "0", "output": "1000000"}


@pytest.mark.parametrize("running_usage", [True, False])
@pytest.mark.parametrize("tokens", [4, 256, 700])
def test_without_max_tokens_the_upstream_is_told_where_the_money_ends(
    gateway, upstream, tokens, running_usage
):
    upstream.script = partial(like_vllm, tokens_an_event=4, running_usage=running_usage)
    tenant = gateway.new_tenant(credit=str(tokens), rates=ONE_A_TOKEN)
    [choice] = tenant.chat(max_tokens=None).json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("length", "a" * tokens)
    assert (billed(tenant), tenant.balance()) == (("completed", 2, 0, tokens, False), "0")


def test_where_its_context_might_not_hold_that_the_stream_is_cut_instead(gateway, upstream):
    upstream.script = partial(like_vllm, tokens_an_event=3)
    tenant = gateway.new_tenant(credit="700", rates=ONE_A_TOKEN)
    [choice] = tenant.chat(max_tokens=None, messages=[{"role": "user", "content": "x" * 4000}]).json()[
        "choices"
    ]
    assert (choice["finish_reason"], len(choice["message"]["content"])) == ("length", 702)
    assert (billed(tenant), tenant.balance()) == (("completed", 4000, 0, 700, False), "0")
    assert upstream.calls[0].ended.wait(10)


def test_a_prompt_that_is_abandoned_is_free_but_counts_against_the_rate(gateway, upstream):
    tenant, done = gateway.new_tenant(limits={"tokens_per_minute": 100}), threading.Event()

    def script(call):
        yield call.piece("")
        done.wait(60)

    upstream.script = script
    with tenant.stream("/chat/completions", messages=[{"role": "user", "content": "x" * 100}]):
        pass
    assert billed(tenant) == ("cancelled", 0, 0, 0, False)
    done.set()
    assert tenant.chat().status_code == 429


@pytest.mark.parametrize("prompt", ["word " * 5000, [7] * 5000], ids=["text", "ids"])
def test_a_prompt_that_is_larger_than_the_rate_never_reaches_the_upstream(gateway, upstream, prompt):
    response = gateway.new_tenant(limits={"tokens_per_minute": 100}).complete(prompt=prompt)
    assert (response.status_code, response.headers["x-should-retry"], upstream.calls) == (429, "false", [])


def test_without_a_tokenizer_the_hold_is_by_bytes_and_the_rate_by_what_is_reported(gateway, upstream):
    tenant = gateway.new_tenant(credit="0.000100", limits={"tokens_per_minute": 20})
    assert tenant.complete(prompt="é" * 9).status_code == 402  # 18 bytes, 64 to spare, and 4 tokens at 5
    assert tenant.complete(prompt="é" * 8).status_code == 200
    tenant.credit("1")
    assert [tenant.complete(prompt="x" * 8).status_code for _ in range(2)] == [200, 429]


def test_a_slow_reader_holds_the_upstream_back_slows_nobody_and_loses_nothing(tenant, upstream):
    upstream.script = partial(like_vllm, text="a" * 4000)
    with tenant.stream(max_tokens=20_000) as response:
        [call] = upstream.calls
        wait_for(lambda: call.sent > 200 and call.sent == (time.sleep(0.3) or call.sent))
        assert call.sent < 15_000
        assert tenant.complete().status_code == 200
        assert (
            sum(len(event["choices"][0]["text"]) for event in events_of(response.read().decode()))
            == 4000 * 20_000
        )


def test_readiness_follows_the_upstream(gateway, upstream):
    upstream.models = Whole(401, {})
    wait_for(lambda: not gateway.is_ready())
    assert "check its api_key" in gateway.output
    upstream.models = Whole(404, {})
    wait_for(gateway.is_ready)
    assert json.loads(gateway.printed("(.*does not list.*)"))["listed"] == ["remote/name"]
    upstream.reset()  # each change of kind is probed, and the next test needs the first kind back
    wait_for(lambda: gateway.new_tenant().sdk.models.retrieve(MODEL).max_model_len)


def test_https_is_verified_and_an_upstream_that_goes_away_is_a_502(tmp_path):
    certificate, key = write_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with running_upstream(tls) as secure:
        others = {
            "misnamed": secure.url.replace("127.0.0.1", "localhost"),
            "gone": f"http://127.0.0.1:{free_port()}",
        }
        flags = [f"--upstream={name}={url}" for name, url in others.items()]
        with serve_upstream(tmp_path, secure, *flags, env={"SSL_CERT_FILE": str(certificate)}) as server:
            tenant = server.new_tenant()
            assert tenant.chat().status_code == 200
            assert {code_of(tenant.chat(model=name)) for name in others} == {(502, "upstream_failed")}
            assert "certificate" in server.output


def test_another_saltgate_as_the_upstream_bills_the_same(server, tmp_path):
    inner = server.new_tenant()
    (tmp_path / "saltgate.toml").write_text(
        f'[upstreams."{MODEL}"]\nurl = "{server.url}"\napi_key = "{inner.secret}"'
    )
    with Server(tmp_path) as outer:
        one, other = outer.new_tenant(), outer.new_tenant()
        replies = [tenant.complete(prompt="x" * 40, seed=1, n=2).json() for tenant in (one, one, other)]
        assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 32, 0]
        assert replies[0]["choices"] == inner.complete(prompt="x" * 40, seed=1, n=2).json()["choices"]
        assert [reply["saltgate"]["cost"] for reply in replies] == [
            record["cost"] for record in inner.records()[:0:-1]
        ]


def test_an_upstream_sells_no_leases(gateway, upstream):
    tenant = gateway.new_tenant(price={"implicit_ttl": "5m"})
    assert code_of(tenant.chat(prompt_cache_options={"prewarm": True})) == (400, "unsupported_parameter")
    for path in ("/chat/completions", "/messages"):
        body = {"model": MODEL, "messages": [{"role": "user", "content": "a" * 100}], "max_tokens": 1}
        report = tenant.post(path, json=body | {"cache_control": {"type": "ephemeral"}}).json()["saltgate"]
        assert (report["cache"]["miss"]["reason"], report["cost"]) == ("declined", "0.000105")
    reply = tenant.chat(messages=[{"role": "user", "content": "a" * 100}], prompt_cache_key="k").json()
    assert reply["usage"]["prompt_tokens_details"]["cache_write_tokens"] == 0
    assert tenant.get("/account/cache").json()["data"] == []


def test_an_answer_that_comes_compressed_is_read(tenant, upstream):
    upstream.script = lambda call: Whole(200, call.piece("salt", "stop"), is_compressed=True)
    assert tenant.complete().json()["choices"][0]["text"] == "salt"
    assert "accept-encoding" not in map(str.lower, upstream.calls[0].headers)


def test_a_whole_reply_stands_though_the_connection_is_cut_while_it_waits_unread(tenant, upstream):
    def script(call):
        yield from like_vllm(call)
        raise ConnectionError

    upstream.script = script
    assert tenant.complete(max_tokens=3000).json()["choices"][0]["text"] == "a" * 3000
    assert billed(tenant) == ("completed", 2, 0, 3000, False)


def test_a_long_prompt_arrives_whole(tenant, upstream):
    assert tenant.complete(prompt="x" * 300_000).json()["usage"]["prompt_tokens"] == 300_000


def test_a_client_that_leaves_stops_an_upstream_on_https_at_once(tmp_path):
    certificate, key = write_certificate(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with (
        running_upstream(tls) as secure,
        serve_upstream(tmp_path, secure, env={"SSL_CERT_FILE": str(certificate)}) as server,
    ):
        secure.script = partial(like_vllm, pause=0.02)
        with server.new_tenant().stream(max_tokens=4000) as response:
            next(response.iter_lines())
        assert secure.calls[0].ended.wait(10)  # a polite close takes 30 seconds


@pytest.mark.parametrize("is_running", [False, True])
def test_an_output_count_that_cannot_be_true_is_estimated(gateway, tenant, upstream, is_running):
    def script(call):
        usage = {"usage": call.usage(3000)}
        yield call.piece("a") | (usage if is_running else {})
        yield call.piece("b", "stop")
        yield {"choices": [], **usage}

    upstream.script = script
    assert tenant.chat().json()["choices"][0]["message"]["content"] == "ab"
    [record] = tenant.records()
    assert (record["tokens"]["uncached"], record["tokens"]["output"], record["estimated"]) == (2, 2, True)
    warning = gateway.logged("impossible token count")[-1]
    assert (warning["id"], warning["reported"], warning["billed"]) == (record["id"], 3000, 2)


def test_a_prompt_is_billed_as_no_more_than_it_could_have_been(gateway, tenant, upstream):
    upstream.script = lambda call: [call.piece("a", "stop") | {"usage": call.usage(1, prompt_tokens=10**9)}]
    tenant.chat()
    [record] = tenant.records()
    sent, held = int(upstream.calls[0].headers["Content-Length"]), len("userHi") + 8 + 64
    assert (record["tokens"]["uncached"], record["estimated"]) == (2 * held + sent + 4096, True)
    assert gateway.logged("impossible token count")[-1]["reported"] == 10**9


def test_hidden_reasoning_past_max_tokens_is_billed(tenant, upstream):
    upstream.script = lambda call: [call.piece("a", "stop") | {"usage": call.usage(1, reasoning_tokens=900)}]
    assert tenant.chat().json()["usage"]["completion_tokens"] == 901
