import json
import time
from decimal import Decimal
from pathlib import Path

import pytest

from saltgate.billing.prices.tokens import Tokens
from saltgate.gateway.bench.load import RequestResult
from saltgate.gateway.bench.report import Targets, report_of
from tests.support.server import MODEL
from tests.support.upstream import Whole, like_vllm


def test_its_hit_rate_and_cost_are_the_gateways_own(server, tenant, run):
    lengths = "--prefix-tokens 12 --prefixes 2 --input-tokens 2-4 --output-tokens 3-5"
    line = f"bench {server.url}/v1 --requests 6 --concurrency 1 {lengths} --plot run.html --json"
    report = json.loads(run(line, SALTGATE_API_KEY=tenant.secret).stdout)
    totals = tenant.get("/account/usage").json()["totals"]
    assert (report["completed"], report["errors"], report["currency"]) == (6, {}, "USD")
    assert report["hit_rate"] == Tokens(**totals["tokens"]).hit_rate > 0.3
    assert Decimal(report["cost_per_request"]) == round(Decimal(totals["cost"]) / 6, 10)
    assert report["output_tokens_per_second"] * report["seconds"] == pytest.approx(totals["tokens"]["output"])
    assert "Time per token" in Path("run.html").read_text()
    assert "401: No API key" in run(f"bench {server.url}/v1").stderr


def test_a_file_is_sent_as_it_is_and_failures_are_counted_apart(upstream, run):
    def script(call):
        if call.body.get("prompt") == "refuse":
            return Whole(429, {"error": {"message": "Slow down."}})
        return [call.piece("a")] if call.body.get("prompt") == "cut" else like_vllm(call, text="\u2028")

    upstream.script = script
    bodies = [{"prompt": text, "max_tokens": 2} for text in ("one\u2028two", "refuse", "cut")]
    lines = [
        *bodies,
        {"custom_id": "1", "body": {"messages": [{"role": "user", "content": "Hi!"}], "max_tokens": 3}},
    ]
    Path("traffic.jsonl").write_text(
        "\r\n\r\n".join(json.dumps(one, ensure_ascii=False) for one in lines), "utf-16"
    )
    result = run(
        f"bench {upstream.url} --model {MODEL} --traffic traffic.jsonl "
        "--requests 5 --concurrency 1 --price 1000 0 2000"
    )
    assert [call.path.endswith("/chat/completions") for call in upstream.calls] == [False] * 3 + [True, False]
    assert (result.exit_code, upstream.calls[0].body["prompt"]) == (1, "one\u2028two")
    for words in (
        "3 completed and 2 failed",
        "429: Slow down.",
        "without its usage",
        "Cost per request  0.0103333333",
    ):
        assert words in result.stdout


def test_at_a_fixed_rate_the_wait_for_a_place_counts(upstream, run):
    def slow(call):
        time.sleep(0.1)
        return like_vllm(call)

    upstream.script = slow
    line = f"bench {upstream.url} --model m --output-tokens 1 --token-ids --json"
    line += " --requests 5 --concurrency 1 --rate 1e6"
    assert json.loads(run(line).stdout)["first_token_ms"]["p99"] > 490


def test_percentiles_and_goodput():
    outcomes = [
        RequestResult(0, n / 100, n / 100 + 0.05 * (n % 2 + 1), Tokens(1, 3, output=2)) for n in range(1, 101)
    ]
    report = report_of([*outcomes, RequestResult(0, ended=2, error="down")], Targets(500, 75))
    times = report.first_token_ms
    assert (times.p50, times.p95, times.p99) == pytest.approx((500, 950, 990))
    assert (report.within_targets, report.goodput, report.hit_rate, report.cost_per_request) == (
        25,
        12.5,
        0.75,
        None,
    )


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ('{"prompt": "a"}\n{"prompt": ', "", "Line 2 is not one whole JSON object"),
        ('{"input": "a"}', "", "Line 1 must have either"),
        ("\n", "", "no requests"),
        ('{"prompt": "a"}', "--input-tokens 5", "--input-tokens is for made-up traffic"),
        ('{"prompt": "a"}', "--rate nan", "above 0"),
        ('{"prompt": "a"}', "--plot nowhere/run.html", "cannot write"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(upstream, run, content, options, cause):
    Path("traffic.jsonl").write_text(content)
    assert cause in run(f"bench {upstream.url} --traffic traffic.jsonl {options}").stderr
    assert upstream.calls == []
