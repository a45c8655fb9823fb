"""A real llama-server as the upstream, with the tiny models as GGUF."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness import programs
from harness.programs import wait_for
from tests.support import sessions
from tests.support.image_files import image_file, image_part
from tests.support.reciter import WEATHER
from tests.support.server import MODEL, Server, code_of, events_of
from tests.support.sweeps import sized
from tests.support.upstream import billed

SCRIPTED = "scripted"
ONLY_A = {"logit_bias": {"97": 100}}


@pytest.fixture(scope="module")
def llama(missing, tiny_model, tmp_path_factory):
    from harness.gguf_files import write_gguf

    if not programs.llama_server_program():
        missing("llama-server", "conda install -c conda-forge llama.cpp, or brew install llama.cpp")
    folder = tmp_path_factory.mktemp("llama")
    tiny = write_gguf(tiny_model, folder / "tiny.gguf", is_random=True)
    scripted = write_gguf(sessions.write_model(tmp_path_factory.mktemp("scripted")), folder / "scripted.gguf")
    with (
        programs.running_llama_server(tiny) as url,
        programs.running_llama_server(scripted, "--ctx-size", "4096") as scripted_url,
        Server(folder, "--upstream", f"{MODEL}={url}", "--upstream", f"{SCRIPTED}={scripted_url}") as server,
    ):
        server.llama_url = url
        yield server
        assert ("Traceback" in server.output, server.logged("upstream failed")) == (False, [])


@pytest.fixture
def tenant(llama):
    return llama.new_tenant(models=(MODEL, SCRIPTED))


def test_a_stream_is_what_the_server_itself_gives(llama, tenant):
    body = {
        "prompt": "The sea",
        "max_tokens": 12,
        "temperature": 0,
        "logit_bias": dict.fromkeys(map(str, range(97, 123)), 50),
    }
    own = httpx.post(
        f"{llama.llama_url}/completions", json=body | {"cache_prompt": False}, trust_env=False
    ).json()
    events = events_of(tenant.complete(**body, stream=True).text)
    assert "".join(event["choices"][0]["text"] for event in events) == own["choices"][0]["text"]
    assert billed(tenant) == ("completed", 7, 0, 12, False)
    assert [model.max_model_len for model in tenant.sdk.models.list()] == [2048, 4096]


@pytest.mark.parametrize("choice", [{"type": "auto"}, {"type": "tool", "name": "weather"}])
def test_a_tool_loop(tenant, choice):
    tools = [{"name": name, "input_schema": WEATHER.schema} for name in ("other", "weather")]
    messages = [{"role": "user", "content": sessions.request_for("weather")}]
    ask = {"model": SCRIPTED, "max_tokens": 32_000, "tools": tools, "messages": messages, "timeout": 60}
    with tenant.anthropic.messages.stream(
        **ask, tool_choice=choice, cache_control={"type": "ephemeral"}
    ) as stream:
        reply = stream.get_final_message()
    call = reply.content[-1]
    assert (reply.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Fog"}
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert tenant.anthropic.messages.create(**ask).content[0].text == sessions.DONE


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_every_choice_is_billed_and_the_prompt_once(tenant, route):
    reply = getattr(tenant, route)(n=2, max_tokens=10, **ONLY_A).json()
    assert [one.get("text") or one["message"]["content"] for one in reply["choices"]] == ["a" * 10] * 2
    status, uncached, read, output, is_estimate = billed(tenant)
    assert (status, uncached + read, output, is_estimate) == (
        "completed",
        42 if route == "chat" else 2,
        20,
        False,
    )


def test_constraints_and_many_stops(tenant):
    def text(**fields):
        return tenant.chat(max_tokens=40, **fields).json()["choices"][0]["message"]["content"]

    assert text(guided_choice=['sä"lt', "sea"]) in ('sä"lt', "sea")
    assert json.loads(text(guided_json={"enum": [1, 2]}, logit_bias={"258": 100})) in (1, 2)
    assert text(stop=[f"b{number}" for number in range(99)] + ["aaa"], **ONLY_A) == ""


def test_a_client_that_leaves_pays_for_what_came_and_frees_the_slot(llama, tenant):
    with tenant.stream(
        "/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=1990, **ONLY_A
    ) as response:
        next(line for line in response.iter_lines() if '"content":"a' in line)
    status, uncached, read, output, is_estimate = billed(tenant)
    assert (status, uncached + read, 0 < output < 1990, is_estimate) == ("cancelled", 42, True, False)
    slots = llama.llama_url.replace("/v1", "/slots")
    wait_for(lambda: not any(slot["is_processing"] for slot in httpx.get(slots, trust_env=False).json()))


def test_a_prompt_past_its_context(tenant):
    assert code_of(tenant.chat(messages=[{"role": "user", "content": "x" * 3000}])) == (
        400,
        "context_length_exceeded",
    )


def test_a_tenant_is_not_shown_anothers_prompt_as_cached(llama, tenant):
    def cached(response):
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    secret, other = "".join(random.choices("abcdef", k=94)), llama.new_tenant()
    chat = {"messages": [{"role": "user", "content": secret}], **ONLY_A}
    first, again, across = (cached(one.chat(**chat)) for one in (tenant, tenant, other))
    assert (max(first, across) < 16, again > 94) == (True, True)  # the template begins alike for all
    assert [cached(one.complete(prompt=secret, **ONLY_A)) for one in (tenant, other)] == [0, 0]


def test_many_requests_and_no_failure(tenant):
    count = sized(400, thorough=2000)

    def ask(number):
        return (tenant.chat if number % 2 else tenant.complete)(
            max_tokens=1, stream=number % 3 == 0, **ONLY_A
        )

    with ThreadPoolExecutor(8) as pool:
        answers = Counter((one.status_code, '"error"' in one.text) for one in pool.map(ask, range(count)))
    totals = tenant.get("/account/usage").json()["totals"]
    assert (answers, totals["requests"], totals["tokens"]["output"]) == ({(200, False): count}, count, count)


def test_the_probe_finds_that_it_takes_no_images(tenant):
    shown = {"role": "user", "content": [image_part(image_file())]}
    assert "This model takes no images" in tenant.chat(messages=[shown]).text
    later = [shown, {"role": "assistant", "content": "A cat."}, {"role": "user", "content": "So?"}]
    [named] = tenant.chat(messages=later, max_tokens=1, **ONLY_A).json()["saltgate"]["ignored"]
    assert named["reason"] == "This model takes no images."
