"""Images in every dialect, as far as an upstream and the bill."""

import hashlib
import json
import random
from decimal import Decimal

import pytest

from harness.programs import wait_for
from tests.support.dialects import Ask, Call, Picture, Result, Text
from tests.support.image_files import data_url, image_file, image_part, opened, png_that_claims
from tests.support.server import code_of
from tests.support.transcripts import opt_in, transcript_of
from tests.support.upstream import Whole

RED, GREEN = image_file(), image_file(color="green")
NOTE = "was left out here"
ANSWERED = {"role": "assistant", "content": "A cat."}
CALLS = [Call("c1", "shot", {}), Call("c2", "shot", {})]
SCREENSHOTS = [
    ("user", [Text("Look.")]),
    ("assistant", CALLS),
    ("user", [Result("c1", "One", picture=Picture(RED)), Result("c2", "Two", picture=Picture(GREEN))]),
]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def ask(customer, model, *messages, headers=None):
    return customer.chat(headers, model=model, messages=list(messages), max_tokens=1)


def ignored(response):
    named = response.raise_for_status().json()["saltgate"].get("ignored", ())
    return {one["param"]: one["reason"] for one in named}


def sent(server):
    return server.calls[-1].body["messages"]


def urls(server):
    parts = (part for one in sent(server) if isinstance(one["content"], list) for part in one["content"])
    return [part["image_url"]["url"] for part in parts if "image_url" in part]


@pytest.mark.parametrize("stream", [False, True])
def test_every_dialect_makes_the_same_prompt_and_bill(dialect, servers, stream):
    turns = [("user", [Text("a"), Text("b"), Picture(GREEN), Text("c")]), *SCREENSHOTS[1:]]
    answer = dialect.ask(Ask(turns, model="vllm"), stream)
    question, _, *results, shown = sent(servers["vllm"])
    assert question == user(text("a\nb"), image_part(GREEN), text("c"))
    assert [one["content"] for one in results] == [
        f"{name}[The image follows the results.]" for name in ("One", "Two")
    ]
    label = text("From the result of shot:")
    assert shown == user(label, image_part(RED), label, image_part(GREEN))
    assert answer.uncached == 4 + 2 * 35 + 2 * 24 + 3 * 6  # texts, notes, labels and images


def test_a_model_that_takes_none_refuses_a_question_and_leaves_out_the_rest(dialect, servers):
    with pytest.raises(dialect.error, match="This model takes no images"):
        dialect.ask(Ask([("user", [Picture(RED)])], model="text"), stream=False)
    dialect.ask(Ask(SCREENSHOTS, model="text"), stream=False)
    assert (len(servers["text"].calls), json.dumps(sent(servers["text"])).count(NOTE)) == (1, 2)


@pytest.mark.parametrize(("model", "kept"), [("one image", [data_url(GREEN)]), ("mistaken", [])])
def test_a_server_that_refuses_screenshots_gets_fewer(customer, servers, model, kept):
    turns = [user(image_part(RED)), ANSWERED, user(image_part(GREEN)), ANSWERED, user(text("So?"))]
    assert "refused" in ignored(ask(customer, model, *turns))["messages[0].content[0].image_url"]
    assert urls(servers[model]) == kept
    assert code_of(ask(customer, model, user(image_part(RED), image_part(GREEN)))) == (400, "invalid_value")


def test_a_pool_gives_images_to_the_member_that_takes_them(front, servers):
    members = [{"url": servers[name].url, "model": "remote/name"} for name in ("text", "llama.cpp")]
    members[1]["priority"] = 1
    front.create("/models", name="mixed", upstreams=members)
    wait_for(lambda: sum(line["upstream"] == "mixed" for line in front.logged("upstream probed")) >= 2)
    customer = front.new_tenant(models=["mixed"])
    for part in image_part(RED), text("Hi"):
        ask(customer, "mixed", user(part)).raise_for_status()
    assert (urls(servers["llama.cpp"]), urls(servers["text"])) == ([data_url(RED)], [])
    members[1]["draining"] = True
    front.admin("PATCH", "/models/mixed", json={"upstreams": members}).raise_for_status()
    assert ask(customer, "mixed", user(image_part(RED))).status_code == 503


@pytest.mark.parametrize(
    ("path", "part"),
    [
        ("/chat/completions", {"type": "image_url", "image_url": "https://example.com/a.png"}),
        ("/responses", {"type": "input_image", "image_url": "https://example.com/a.png"}),
        ("/responses", {"type": "input_image", "file_id": "file-1"}),
        ("/messages", {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}),
    ],
)
def test_no_url_is_fetched_or_passed_on(customer, servers, path, part):
    def send(*messages):
        fields = {"input": messages} if path == "/responses" else {"messages": messages, "max_tokens": 1}
        return customer.post(path, json={"model": "vllm", **fields})

    refused = send(user(part))
    assert (refused.status_code, "fetches no URL" in refused.text, servers["vllm"].calls) == (400, True, [])
    [reason] = ignored(send(user(part), ANSWERED, {"role": "user", "content": "So?"})).values()
    assert ("fetches no URL" in reason, "example" in json.dumps(sent(servers["vllm"]))) == (True, False)


def test_the_limits_of_a_request_refuse_a_question_and_drop_the_oldest_of_the_rest(customer, servers):
    for parts, problem in (
        ([image_part(RED)] * 101, "100 images"),
        ([image_part(png_that_claims(7000, 7000))] * 5, "pixels in all"),
    ):
        error = ask(customer, "vllm", user(*parts)).json()["error"]
        assert (error["param"], problem in error["message"]) == ("messages[0].content[0].image_url", True)
    turns = user(image_part(GREEN)), ANSWERED, user(*[image_part(RED)] * 100)
    assert list(ignored(ask(customer, "vllm", *turns))) == ["messages[0].content[0].image_url"]
    assert urls(servers["vllm"]) == [data_url(RED)] * 100


def test_a_server_gets_files_that_it_reads_upright_and_after_the_tag(customer, servers):
    files = image_file("JPEG", orientation=6), image_file("WEBP"), image_file("GIF"), RED
    for model, forms in ("llama.cpp", "JPEG JPEG PNG PNG"), ("vllm", "JPEG WEBP GIF PNG"):
        assert not ignored(ask(customer, model, user(*map(image_part, files))))
        images = list(map(opened, urls(servers[model])))
        assert ([one.format for one in images], images[0].size) == (forms.split(), (20, 40))
        assert urls(servers[model])[1].startswith(f"data:image/{forms.split()[1].lower()};")
    ask(customer, "llama.cpp", user(image_part(RED)), ANSWERED, user(text("So?")))
    system, first, *_ = sent(servers["llama.cpp"])
    assert first == user(text(system["content"] + "\n"), image_part(RED))


def test_detail_is_passed_on_or_named(customer, servers):
    low, new = user(image_part(RED, detail="low")), user(image_part(RED, detail="finest"))
    assert (ignored(ask(customer, "openai", low)), sent(servers["openai"])[-1]) == ({}, low)
    for model, message in ("vllm", low), ("openai", new):
        assert list(ignored(ask(customer, model, message))) == ["messages[0].content[0].image_url.detail"]
        assert sent(servers[model])[-1] == user(image_part(RED))


@pytest.mark.parametrize("model", ["vllm", "llama.cpp", "openai", "tokenized"])
@pytest.mark.parametrize("size", [(8, 8), (1920, 1080), (2048, 768), (6000, 4000)])
def test_the_hold_covers_what_the_server_counts(front, customer, model, size):
    question = user(image_part(png_that_claims(*size)))
    cost = Decimal(ask(customer, model, question).json()["saltgate"]["cost"])
    poor = front.new_tenant(models=[model], credit=str(cost - Decimal("0.000000001")))
    assert ask(poor, model, question).status_code == 402


def test_base64_is_not_counted_as_text(front):
    noisy = RED + random.Random(0).randbytes(500_000)
    customer = front.new_tenant(models=["vllm"], limits={"tokens_per_minute": 1000})
    assert ask(customer, "vllm", user(image_part(noisy))).json()["usage"]["prompt_tokens"] == 6


def test_every_count_of_tokens_has_the_image(customer, monkeypatch):
    picture, model = Picture(RED), "llama.cpp"
    source = {"type": "base64", "media_type": "image/png", "data": picture.base64}
    blocks = [{"image": {"format": "png", "source": {"bytes": RED}}}]
    counts = {
        customer.anthropic.messages.count_tokens(
            model=model, messages=[user({"type": "image", "source": source})]
        ).input_tokens,
        customer.sdk.responses.input_tokens.count(
            model=model, input=[user({"type": "input_image", "image_url": picture.url})]
        ).input_tokens,
        customer.bedrock(monkeypatch).count_tokens(
            modelId=model, input={"converse": {"messages": [user(*blocks)]}}
        )["inputTokens"],
    }
    assert counts == {1101}


def test_a_stored_response_keeps_its_images(customer, servers):
    api, part = customer.sdk.responses, {"type": "input_image", "image_url": data_url(RED), "detail": "high"}
    first = api.create(model="openai", input=[user(part)])
    second = api.create(model="openai", input="And?", previous_response_id=first.id)
    assert sent(servers["openai"])[1]["content"][-1] == image_part(RED, detail="high")
    item = api.input_items.list(second.id, order="asc").data[0]
    assert item.content[0].to_dict(exclude_none=True) == part
    api.create(model="vllm", input=[{"type": "item_reference", "id": item.id}])
    assert urls(servers["vllm"]) == [data_url(RED)]
    [named] = api.create(model="text", input="And?", previous_response_id=second.id).saltgate["ignored"]
    assert named == {"param": "previous_response_id", "reason": "This model takes no images."}


def test_a_stored_conversation_outlasts_its_room_for_images(customer, servers):
    previous = None
    for data in RED, GREEN:
        part = {"type": "input_image", "image_url": data_url(data + bytes(7 * 2**20))}
        body = {"model": "vllm", "input": [user(part)], "previous_response_id": previous}
        previous = customer.post("/responses", json=body).json()["id"]
    last = customer.post(
        "/responses", json={"model": "vllm", "input": "So?", "previous_response_id": previous}
    )
    assert "keeps its last 16 MiB" in ignored(last)["previous_response_id"]
    assert urls(servers["vllm"]) == [part["image_url"]]


def test_truncation_counts_images(customer, servers):
    turn = [user({"type": "input_image", "image_url": data_url(RED)}), ANSWERED]
    body = {"model": "llama.cpp", "input": [*turn * 40, turn[0]], "truncation": "auto", "store": False}
    assert list(ignored(customer.post("/responses", json=body))) == ["input"]
    assert 10 < len(urls(servers["llama.cpp"])) < 32_000 // 1100


def test_a_batch_line_has_images(customer, servers):
    body = {"model": "vllm", "messages": [user(image_part(RED))]}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body})
    file = customer.sdk.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = customer.sdk.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    wait_for(lambda: customer.sdk.batches.retrieve(batch.id).request_counts.completed)
    assert urls(servers["vllm"]) == [data_url(RED)]


def test_an_idempotency_key_is_for_one_image_however_it_is_written(customer, servers):
    key, bare = {"Idempotency-Key": "k"}, {"type": "image_url", "image_url": Picture(RED).base64}
    statuses = [
        ask(customer, "vllm", user(*parts), headers=key).status_code
        for parts in (
            [text("a"), image_part(RED)],
            [text("a"), bare],
            [text("a"), image_part(GREEN)],
            [image_part(RED), text("a")],
            [text("a"), image_part(RED, detail="low")],
        )
    ]
    assert (statuses, len(servers["vllm"].calls)) == ([200, 200, 422, 422, 422], 1)


def test_no_transcript_log_or_error_has_an_image(front, customer, servers):
    reader, encoded = opt_in(customer), Picture(RED).base64
    answer = ask(customer, "vllm", user(image_part(RED)))
    [passage] = transcript_of(reader, answer.headers["x-request-id"])["prompt"]
    assert f"40 by 20 pixels, with the SHA-256 {hashlib.sha256(RED).hexdigest()}" in passage["text"]
    for status in 400, 502:
        servers["vllm"].script = lambda _, status=status: Whole(status, {"error": f"Bad: {data_url(RED)}"})
        assert encoded[:30] not in ask(customer, "vllm", user(image_part(RED))).text
    wait_for(lambda: front.logged("upstream failed"))
    assert encoded[:30] not in front.output
