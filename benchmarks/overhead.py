"""One worker in front of an instant upstream, beside LiteLLM or another release. Exits 1 on a miss."""

import json
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks import peers, servers
from harness.programs import running_postgres, running_redis

MODEL = "mock"
# Over each peer's: the least requests a second, and the most added latency.
TARGETS = {"LiteLLM": (35, 1 / 7), "Baseline": (0.9, 1.1)}
# Every limit is on, for the tenant and for its key, and too high to refuse anything.
LIMITS = {
    "requests_per_minute": 10**9,
    "tokens_per_minute": 10**12,
    "concurrent_requests": 10**6,
    "monthly_budget": "1000000",
    "allowed_models": [MODEL],
}

_BODY = json.dumps(
    {"model": MODEL, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16}
)
SCRIPT = f"""
wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", [[{_BODY}]], "application/json"
function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print("result", summary.requests, summary.duration, latency:percentile(50), failed)
end
"""
# A thousand end users take turns, each request with two tags.
_ATTRIBUTED = """
wrk.headers["x-saltgate-tags"] = "team=search,production"
local requests, sent = {}, 0
function init()
  for n = 1, 1000 do
    requests[n] = wrk.format(nil, nil, nil, '{"user": "user-' .. n .. '", ' .. wrk.body:sub(2))
  end
end
function request()
  sent = sent + 1
  return requests[1 + sent % #requests]
end
"""


@dataclass(frozen=True)
class Load:
    requests: int
    per_second: float
    median_ms: float


def load(endpoint: servers.Endpoint, script: Path, connections: int, seconds: int) -> Load:
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s", "-s", str(script)]
    command += ["-H", f"Authorization: Bearer {endpoint.key}", f"{endpoint.url}/v1/chat/completions"]
    [line] = re.findall(
        r"result\s(.*)", subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )
    requests, microseconds, median, failed = map(float, line.split())
    if failed or not requests:
        raise SystemExit(f"{endpoint.url} failed {failed:.0f} of {requests:.0f} requests")
    time.sleep(3 if connections > 1 else 0.5)  # for the requests that wrk walked away from
    return Load(int(requests), requests / microseconds * 1e6, median / 1000)


_PROGRAM = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.option("--litellm", type=_PROGRAM, help="The litellm program, in an environment of its own.")
@click.option("--baseline", type=_PROGRAM, help="The saltgate program of another release, likewise.")
@click.option("--rounds", type=click.IntRange(1, 20), default=7, show_default=True)
@click.option("--seconds", type=click.IntRange(1, 60), default=5, show_default=True, help="Of each load.")
@click.option("--attributed", is_flag=True, help="Send an end user and tags with each request.")
def main(litellm: Path | None, baseline: Path | None, rounds: int, seconds: int, attributed: bool) -> None:
    if not (litellm or baseline):
        raise click.UsageError("give --litellm or --baseline, or both")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (script := scratch / "request.lua").write_text(SCRIPT + _ATTRIBUTED if attributed else SCRIPT)
        upstream = stack.enter_context(servers.mock_upstream(scratch))
        postgres, redis = stack.enter_context(running_postgres()), stack.enter_context(running_redis())

        def serve(folder: Path, program: Path, database_url: str) -> servers.Saltgate:
            flags = "--upstream", f"{MODEL}={upstream.url}/v1", "--redis-url", redis.url
            return stack.enter_context(
                servers.saltgate(folder, *flags, "--database-url", database_url, script=program)
            )

        gateway = serve(scratch, servers.SALTGATE, database_url := postgres.new_database())
        tenant_id, tenant = gateway.new_tenant(credit="1000000", **LIMITS)
        endpoints = {"Upstream alone": upstream, "Saltgate": tenant}
        if baseline:
            (folder := scratch / "baseline").mkdir()
            other = serve(folder, baseline, postgres.new_database())
            endpoints["Baseline"] = other.new_tenant(credit="1000000", **LIMITS)[1]
        if litellm:
            endpoints["LiteLLM"] = stack.enter_context(peers.litellm(litellm, upstream, MODEL, scratch))

        # They take turns, so that noise on the machine falls on all alike. Round 0 warms them up.
        runs: dict[str, list[tuple[Load, Load]]] = {name: [] for name in endpoints}
        for _ in range(rounds + 1):
            for name, endpoint in endpoints.items():
                runs[name].append((load(endpoint, script, 1, seconds), load(endpoint, script, 64, seconds)))

        answered = sum(one.requests for pair in runs["Saltgate"] for one in pair)
        billed = gateway.admin("GET", "/usage", params={"tenant_id": tenant_id})["totals"]["requests"]
        books = servers.reconcile(scratch, database_url)

    print(f"Saltgate answered {answered} requests and recorded {billed}. {books.stdout.strip()}")
    latency, speed = {}, {}
    for name, (_, *pairs) in runs.items():
        medians, speeds = [alone.median_ms for alone, _ in pairs], [many.per_second for _, many in pairs]
        latency[name], speed[name] = statistics.median(medians), statistics.median(speeds)
        print(
            f"{name:15} {latency[name]:6.2f} ms at 1 connection ({min(medians):.2f} to {max(medians):.2f})  "
            f"{speed[name]:7.0f} requests/s at 64 ({min(speeds):.0f} to {max(speeds):.0f})"
        )
    added = {name: median - latency["Upstream alone"] for name, median in latency.items()}
    is_met = billed >= answered and books.returncode == 0
    for peer in TARGETS.keys() & endpoints.keys():
        faster, later = speed["Saltgate"] / speed[peer], added["Saltgate"] / added[peer]
        print(
            f"Beside {peer}: {faster:.2f} times the requests a second, {later:.2f} times the added latency."
        )
        is_met &= faster >= TARGETS[peer][0] and later <= TARGETS[peer][1]
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
