"""Codex CLI, Claude Code and opencode, as published, through whole sessions."""

import json
from collections import Counter
from decimal import Decimal

import pytest

from tests.support.agents import ClaudeCode, Codex, Opencode
from tests.support.server import MODEL
from tests.support.sessions import AFTER, BEFORE, DONE, SESSIONS, ScriptedUpstream, request_for

pytestmark = [pytest.mark.own_network, pytest.mark.usefixtures("npm_clients")]

UPSTREAM = "remote/name"
RATES = {"uncached": "1", "read": "0.10", "written": "1.25", "output": "5"}
# Codex has freeform tools and tool search only for a model whose name it knows.
EVERY_SESSION = pytest.mark.parametrize(
    ("kind", "session"),
    [(Codex, "codex"), (Codex, "freeform"), (ClaudeCode, "claude"), (Opencode, "opencode")],
)


def run_session(agent, tenant, session):
    """Returns the tokens of each request, after checking the file and the bill."""
    assert agent.ask(request_for(session))
    printed = json.dumps(agent.events)
    assert (agent.file.read_text(), BEFORE.strip() in printed, DONE in printed) == (AFTER, True, True)

    records = tenant.records()[::-1]
    assert [record["status"] for record in records] == ["completed"] * (len(SESSIONS[session]) + 1)
    turns = [
        Counter(
            uncached=tokens["uncached"],
            read=tokens["cache_read"],
            written=sum(tokens["cache_write"].values()),
            output=tokens["output"],
        )
        for tokens in (record["tokens"] for record in records)
    ]
    billed = sum(turns, Counter())
    cost = sum(Decimal(RATES[name]) * count for name, count in billed.items()) / 10**6
    if not agent.sees_writes:
        billed["uncached"] += billed.pop("written", 0)
    assert +agent.usage == billed
    assert Decimal(tenant.balance()) == -cost
    return turns


@EVERY_SESSION
def test_a_session_on_the_engine_buys_leases_and_reads_them(tenant, tmp_path, kind, session):
    turns = run_session(
        kind(tenant, "gpt-5.5" if session == "freeform" else MODEL, tmp_path), tenant, session
    )
    assert (turns[0]["read"], turns[0]["written"] > 25_000) == (0, True)
    for earlier, later in zip(turns, turns[1:], strict=False):  # noqa: RUF007
        assert later["read"] >= earlier["read"] + earlier["written"] - 16


@EVERY_SESSION
def test_a_session_on_an_upstream(tenant, upstream, tmp_path, kind, session):
    upstream.script = ScriptedUpstream(session)
    run_session(
        kind(tenant, "gpt-5.5-remote" if session == "freeform" else UPSTREAM, tmp_path), tenant, session
    )
    last = upstream.calls[-1].body
    called = [call["function"]["name"] for one in last["messages"] for call in one.get("tool_calls", ())]
    assert called == [name for name, _ in SESSIONS[session]]
    assert set(called) <= {tool["function"]["name"] for tool in last["tools"]}
    results = [one["content"] for one in last["messages"] if one["role"] == "tool"]
    assert [text for text in results if "error" in text.lower() or "unsupported" in text] == []


@pytest.mark.parametrize(
    ("kind", "session"), [(Codex, "codex"), (ClaudeCode, "claude"), (Opencode, "opencode")]
)
def test_an_agent_compacts_after_a_context_error_and_goes_on(tenant, upstream, tmp_path, kind, session):
    # Codex compacts when usage nears the context, and shortens a compaction that is refused as too long.
    upstream.script = script = ScriptedUpstream(session, overflows=True, looks_full=kind is Codex)
    (agent := kind(tenant, UPSTREAM, tmp_path)).ask(request_for(session))
    assert (script.refusals > 0, script.summaries, agent.file.read_text()) == (True, 1, AFTER)
    assert DONE in json.dumps(agent.events[-3:])
