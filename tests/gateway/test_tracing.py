"""What explains a reply, and who may see it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.programs import wait_for
from tests.support.commands import answer, said
from tests.support.console import crawl, new_user
from tests.support.databases import execute
from tests.support.server import MODEL, code_of, events_of, serve_upstream
from tests.support.things import filled, things_of
from tests.support.transcripts import opt_in, set_retention, transcript_of
from tests.support.upstream import Whole, like_vllm

MARK = "zq7"  # is in the tenant's text
PRIVATE = "xv9"  # is in whatever only the operator may see
TOOL = {"type": "function", "function": {"name": f"find_{MARK}", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tracing")


@pytest.fixture(scope="module")
def proxy(folder, _upstream):
    _upstream.reset()
    with serve_upstream(folder, _upstream) as server:
        server.database = f"sqlite:///{folder}/data/saltgate.db"
        yield server
        assert "Traceback" not in server.output
        assert MARK not in server.output


def test_a_record_has_its_ending_and_settings_and_none_of_the_tenants_text(server, tenant):
    settings = {"temperature": 0.25, "seed": 2**63 + 1, "n": 2, "ignore_eos": True}
    request_id = tenant.complete(prompt=MARK, stop=[MARK, "\0"], logit_bias={"5": 1}, **settings).json()["id"]
    schema = {"type": "json_schema", "json_schema": {"name": MARK, "schema": {"const": MARK * 9}}}
    tenant.chat(response_format=schema).raise_for_status()
    shaped, plain = tenant.records()
    assert plain["sampling"] == settings | {"max_tokens": 4, "stops": 2, "logit_biases": 1}
    assert (plain["finish_reasons"], shaped["sampling"]["format"]) == (["length"], "json")
    assert tenant.get(f"/account/requests/{request_id}").json()["sampling"] == plain["sampling"]
    assert MARK not in json.dumps([shaped, plain])
    assert server.admin("GET", f"/requests/{request_id}/transcript").status_code == 404


def test_no_schema_of_a_tenants_route_has_a_member(proxy):
    document = proxy.http.get("/openapi.json").json()

    def fields_under(prefixes):
        texts = [json.dumps(one) for path, one in document["paths"].items() if path.startswith(prefixes)]
        for text in texts:  # which grows as references are followed
            names = re.findall(r'"#/components/schemas/([^"]+)"', text)
            texts += {json.dumps(document["components"]["schemas"][name]) for name in names} - {*texts}
        return set(re.findall(r'"(\w+)"(?=:)', "".join(texts)))

    private = {"member", "trace", "attempts", "upstream_id"}
    assert (private & fields_under(("/v1", "/model")), private <= fields_under("/admin")) == (set(), True)


def test_the_operator_sees_each_attempt_and_the_tenant_none(proxy, upstream):
    def script(call):
        if call.body["model"] == "broken" or call.body.get("prompt") == "fail":
            return Whole(500, {"error": {"message": f"<b>cause-{PRIVATE}</b>"}})
        return (event | {"id": f"id-{PRIVATE}\0"} for event in like_vllm(call))

    tenant, model = proxy.new_tenant(models=(MODEL, "pooled")), "pooled"
    things = things_of(proxy, tenant) | {"model": model, "dataset": "usage"}
    first = {"url": upstream.url, "name": f"first-{PRIVATE}", "model": "broken"}
    second = {"url": upstream.url, "name": f"second-{PRIVATE}", "model": "sound", "priority": 1}
    proxy.create("/models", name=model, upstreams=[first, second])
    upstream.script = script
    reply = wait_for(lambda: (one := tenant.chat({"idempotency-key": "1"}, model=model)).is_success and one)
    things["request_id"] = request_id = reply.json()["id"]

    page = (owner := new_user(proxy)).get(f"/requests/{request_id}")
    shown = first["name"], "status 500", second["name"], f"id-{PRIVATE}"
    assert ([one for one in shown if one not in page.text], "b" in page.tags) == ([], False)
    for member, is_found in ((second["name"], True), (first["name"], False)):
        assert bool(proxy.admin("GET", "/requests", params={"member": member}).json()["data"]) == is_found
        assert (request_id in owner.get("/requests", member=member).html) == is_found

    lines = [{"custom_id": text, "body": {"model": model, "prompt": text, "max_tokens": 2}} for text in "ab"]
    file = tenant.sdk.files.create(file=("in", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    batch = tenant.sdk.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    output_id = wait_for(lambda: tenant.sdk.batches.retrieve(batch.id).output_file_id)
    things |= {"batch_id": batch.id, "file_id": output_id}
    replies = {
        "reply": reply,
        "replay": tenant.chat({"idempotency-key": "1"}, model=model),
        "stream": tenant.chat(model=model, stream=True),
        "error": tenant.complete(model=model, prompt="fail"),
    }
    assert [one.status_code for one in replies.values()] == [200, 200, 200, 502]
    paths = proxy.http.get("/openapi.json").json()["paths"]
    own = [filled(path, things)[3:] for path in paths if path.startswith("/v1/") and "get" in paths[path]]
    replies |= {path: tenant.get(path) for path in own}
    for kind in ("csv", "jsonl", "focus"):
        replies[kind] = tenant.get("/account/exports/usage", format=kind).raise_for_status()
    replies["by member"] = tenant.get("/account/usage", group_by="member")
    seen = {name: one.text + str(one.headers) for name, one in replies.items()}
    portal = new_user(proxy, tenant_id=tenant.id)
    seen |= {f"portal {path}": page.html for path, page in crawl(portal).items()}
    for path in (f"/requests/{request_id}", f"/playground/turns/{request_id}"):
        seen[f"portal {path}"] = portal.get(path).response.raise_for_status().text
    assert request_id in seen["/account/requests"]
    assert "aa" in seen[f"/files/{output_id}/content"]
    assert [name for name, text in seen.items() if PRIVATE in text] == []
    # Nor can it ask which of its requests a member served.
    assert tenant.get("/account/requests", member=second["name"]).status_code == 400
    assert request_id in portal.get("/requests", member="nobody").html


def test_only_a_tenants_key_with_access_opts_in_and_reads(server, tenant):
    before = tenant.chat().json()["id"]
    assert code_of(set_retention(tenant, 24)) == (403, "forbidden")
    assert server.admin("PATCH", f"/tenants/{tenant.id}", json={"transcript_hours": 1}).status_code == 400
    reader, stranger = opt_in(tenant), opt_in(server.new_tenant())
    assert [set_retention(reader, hours).status_code for hours in (0, 721, "soon", 1.5)] == [400] * 4
    assert tenant.get("/account/transcripts/retention").json() == {"hours": 24}

    reply = tenant.complete(prompt=["One\0", "Two"], stop="zz").json()
    transcript = transcript_of(reader, reply["id"])
    assert transcript["prompt"] == [
        {"kind": "setting", "name": "stop", "text": '["zz"]'},
        {"kind": "text", "text": "One\0"},
        {"kind": "text", "text": "Two", "index": 1},
    ]
    texts = {one.get("index", 0): one["text"] for one in transcript["reply"]}
    assert texts == {one["index"]: one["text"] for one in reply["choices"] if one["text"]}
    path = f"/requests/{reply['id']}/transcript"
    assert [one.get(f"/account{path}").status_code for one in (tenant, stranger)] == [403, 404]
    assert reader.get(f"/account/requests/{before}/transcript").status_code == 404
    assert server.admin("GET", path).json() == transcript

    reads = tenant.get("/account/transcripts/reads").json()["data"]
    assert [one["by"] for one in reads] == ["operator", f"key:{reader.key_id}"]
    events = server.admin("GET", "/audit", params={"tenant_id": tenant.id}).json()["data"]
    assert [(one["action"], one["actor"], one["target_id"]) for one in events[:3]] == [
        ("transcript.read", "admin-key@127.0.0.1", reply["id"]),
        ("transcript.read", f"key:{reader.key_id}", reply["id"]),
        ("transcript.retention", f"key:{reader.key_id}", tenant.id),
    ]
    set_retention(reader, None).raise_for_status()
    assert server.admin("GET", path).status_code == 404


def test_tools_failures_and_cancellations_are_kept(proxy, upstream, run):
    reader = opt_in(tenant := proxy.new_tenant())
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": MARK},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "42"},
    ]
    request_id = tenant.chat(messages=messages, tools=[TOOL]).json()["id"]
    transcript = transcript_of(reader, request_id)
    assert [json.loads(transcript["prompt"][0]["text"]), *transcript["prompt"][1:], *transcript["reply"]] == [
        TOOL["function"],
        {"kind": "text", "role": "user", "text": MARK},
        {"kind": "call", "role": "assistant", "name": "find", "call_id": "c1", "text": '{"a":1}'},
        {"kind": "text", "role": "tool", "name": "find", "call_id": "c1", "text": "42"},
        {"kind": "text", "role": "assistant", "text": "aaaa"},
    ]
    assert answer(run(["tenants", "transcript", request_id, *proxy.store_options])) == transcript
    assert proxy.admin("GET", "/audit").json()["data"][0]["actor"].startswith("cli:")
    assert "no transcript" in said(run(["tenants", "transcript", "req_1", *proxy.store_options]), 1)

    release = upstream.hold_replies()
    with tenant.stream(prompt=MARK, max_tokens=9) as stream:
        [first] = events_of(next(stream.iter_lines()))
    assert transcript_of(reader, first["id"])["reply"][0]["text"] == "a"
    release.set()
    upstream.script = lambda _: Whole(400, {"error": {"message": f"Cannot read {MARK}."}})
    failed = tenant.complete(prompt=MARK).headers["x-request-id"]
    assert transcript_of(reader, failed)["prompt"] == [{"kind": "text", "text": MARK}]
    assert [one["status"] for one in tenant.records()] == ["failed", "cancelled", "completed"]
    assert MARK not in json.dumps(tenant.records())


def test_a_request_that_runs_across_an_erasure_or_an_opt_out_leaves_none(proxy, upstream):
    erased, leaving, staying = (opt_in(proxy.new_tenant()) for _ in range(3))
    transcript_of(erased, erased.chat().json()["id"])
    release = upstream.hold_replies()
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(one.chat) for one in (erased, leaving)]
        wait_for(lambda: len(upstream.calls) == 3)
        assert proxy.admin("POST", f"/tenants/{erased.id}/erase").json()["transcripts"] == 1
        set_retention(leaving, None).raise_for_status()
        release.set()
        assert [one.result().status_code for one in replies] == [200, 200]
    transcript_of(staying, staying.chat().json()["id"])  # which waited behind the others
    kept = {tenant_id for (tenant_id,) in execute(proxy.database, "SELECT tenant_id FROM transcripts")}
    assert kept & {erased.id, leaving.id} == set()
    transcript_of(erased, erased.chat().json()["id"])


def test_a_request_is_billed_while_its_transcript_cannot_be_stored(proxy, upstream, folder):
    reader = opt_in(tenant := proxy.new_tenant())
    execute(proxy.database, "ALTER TABLE transcripts RENAME TO away")
    request_id = tenant.complete(prompt="only in memory").raise_for_status().json()["id"]
    assert [one["status"] for one in tenant.records()] == ["completed"]
    files = (path for path in folder.rglob("*") if path.is_file())
    assert [path for path in files if b"only in memory" in path.read_bytes()] == []
    execute(proxy.database, "ALTER TABLE away RENAME TO transcripts")
    assert transcript_of(reader, request_id)["prompt"][0]["text"] == "only in memory"
