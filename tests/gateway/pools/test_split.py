"""Separate prefill and decode replicas on Ray, beside one engine, with a real model in float32."""

import random

import psutil
import pytest

from harness.programs import wait_for
from harness.ray_cluster import running_ray
from tests.support.pools import (
    EXACT,
    SMALL,
    await_ready,
    counted,
    processes_of,
    replicas,
    requests_by_replica,
    serve_on_ray,
)
from tests.support.server import MODEL, serve_tiny

pytestmark = pytest.mark.own_network


def use(server):
    """The replies' tokens, and the bill."""
    tenant, chance, replies = server.new_tenant(), random.Random(0), []
    prompt = chance.choices(range(200), k=500)
    for added, choices in ((200, 1), (5, 1), (0, 2)):
        fields = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "logprobs": 0, "n": choices}
        answer = tenant.complete(prompt=prompt, **fields).json()
        replies.append([one["logprobs"]["tokens"] for one in answer["choices"]])
        prompt += chance.choices(range(200), k=added)
    marked = {"type": "text", "text": "A long preamble. " * 30, "cache_control": {"type": "ephemeral"}}
    messages = []
    for question in ("One?", "Two? " * 40):
        messages.append({"role": "user", "content": question})
        reply = tenant.anthropic.messages.create(
            model=MODEL, system=[marked], messages=messages, max_tokens=8, extra_body={"temperature": 0}
        )
        replies.append(reply.content)
        messages.append({"role": "assistant", "content": "Yes."})
    return replies, [(one["tokens"], one["cost"]) for one in reversed(tenant.records())]


def test_the_split_gives_one_engines_tokens_and_bill_and_outlasts_its_prefill_replica(tmp_path, tiny_model):
    with serve_tiny(tmp_path, tiny_model, *SMALL, *EXACT) as alone:
        replies, bill = use(alone)
    assert [tokens["cache_read"] > 0 for tokens, _ in bill] == [False, True, True, False, True]
    assert bill[3][0]["cache_write"]

    def start(*more):
        options = "--prefill-replicas", 1, *SMALL, *EXACT, *more
        return serve_on_ray(tmp_path, "split", tiny_model, cluster.address, *options)

    with running_ray(2) as cluster:
        with start() as server:
            await_ready(server, decode=1, prefill=1)
            assert use(server) == (replies, bill)
            assert requests_by_replica(server) == [5, 4]
            assert counted(server, "transfers", "done") >= 4
            assert counted(server, "transfers", "failed") == counted(server, "cache_lost_tokens") == 0
            engines = [processes_of(cluster, one)[1][-1] for one in replicas(server)]

        with start("--transfer-deadline-ms", 1) as server:
            await_ready(server, decode=1, prefill=1)
            assert use(server)[0] == replies
            assert all(engine.is_running() for engine in engines)  # a gateway's restart leaves them be
            engines[1].kill()
            assert use(server) == (replies, bill)

        with start("--max-num-seqs", 7) as server:
            assert "restart one at a time, for a change of max_num_seqs" in server.output
            wait_for(lambda: not psutil.pid_exists(engines[0].pid), 120)
            await_ready(server, decode=1, prefill=1)
            assert use(server) == (replies, bill)
