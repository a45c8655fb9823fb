"""Looks for the settings with the best goodput. It tries one setting at a time.

Each trial has a server of its own, on loopback, with a data folder that goes when it ends.
"""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from saltgate.gateway.bench.load import Target
from saltgate.gateway.bench.report import BenchReport

Settings = Mapping[str, object]

_NAME = "trial"
_SERVE = "from saltgate.gateway.cli import saltgate; saltgate()", "serve", "--port=0"
_CLEAR_GAIN = 1.03  # less is within the noise of one run


class TrialError(Exception):
    """The server did not start with these settings."""


@contextmanager
def trial_server(settings: Mapping[str, object]) -> Iterator[tuple[Target, dict[str, object]]]:
    """Run a server with only these settings. Yields it, and the settings that its engine chose by itself."""
    admin_key = secrets.token_hex()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SALTGATE_")}
    settings = {**settings, "served_model_name": _NAME, "drain_seconds": 0}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value is not None]
    with tempfile.TemporaryDirectory(prefix="saltgate-tune-") as folder:
        with (log := Path(folder) / "server.log").open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-c", *_SERVE, "--data-dir", folder, *flags],
                cwd=folder,
                env=environment | {"SALTGATE_ADMIN_KEY": admin_key},
                stdout=output,
                stderr=output,
            )
        try:
            url = _wait_until_ready(process, log)
            yield Target(f"{url}/v1", _new_key(url, admin_key), _NAME), _choices(log.read_text())
        finally:
            process.terminate()
            process.wait()


def _wait_until_ready(process: subprocess.Popen[bytes], log: Path) -> str:
    while not (found := re.search(r"is ready at (\S+)\n", log.read_text())):
        if process.poll() is not None:
            raise TrialError(log.read_text().strip().rpartition("\n")[2].removeprefix("Error: "))
        time.sleep(0.1)
    return found[1]


def _choices(log: str) -> dict[str, object]:
    """The settings that the engine chose, from the line of the log that says how the model runs."""
    weights = re.search(r"\b(int8|int4|fp8) weights", log)
    drafters = {
        "n-gram speculation": "ngram",
        "suffix speculation": "suffix",
        "EAGLE-3 speculation": "eagle3",
        "MTP speculation": "mtp",
        "speculation with": "draft",
    }
    speculative = next((name for words, name in drafters.items() if words in log), "off")
    return {"quantization": weights[1] if weights else "none", "speculative": speculative}


def _new_key(url: str, admin_key: str) -> str:
    with httpx.Client(
        base_url=f"{url}/admin/v1", headers={"authorization": f"Bearer {admin_key}"}, trust_env=False
    ) as client:
        tenant = client.post("/tenants", json={"name": _NAME}).raise_for_status().json()
        return str(client.post(f"/tenants/{tenant['id']}/keys", json={}).raise_for_status().json()["secret"])


@dataclass(frozen=True)
class Trial:
    settings: Settings
    report: BenchReport

    def beats(self, other: "Trial") -> bool:
        """Whether it has clearly more goodput or, if neither has any, throughput. Failures are no gain."""
        own, theirs = self.report, other.report
        if own.completed < theirs.completed and own.within_targets <= theirs.within_targets:
            return False
        if own.goodput or theirs.goodput:
            return own.goodput > theirs.goodput * _CLEAR_GAIN
        return own.requests_per_second > theirs.requests_per_second * _CLEAR_GAIN


def best_of(
    first: Trial,
    candidates: Mapping[str, Sequence[object]],
    measure: Callable[[Settings], BenchReport | None],
) -> Trial:
    """Try each value with the best other settings so far. `measure` gives `None` for what cannot run."""
    best = first
    for name, values in candidates.items():
        for value in (one for one in values if one != first.settings[name]):
            settings = {**best.settings, name: value}
            if (report := measure(settings)) and (trial := Trial(settings, report)).beats(best):
                best = trial
    return best
