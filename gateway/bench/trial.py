"""A server of our own for one trial: on loopback, with a data folder that goes when it ends."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import httpx

from gateway.bench.load import Target

_NAME = "trial"
_SERVE = "from gateway.cli import saltgate; saltgate()", "serve", "--port", "0", "--served-model-name", _NAME


class TrialError(Exception):
    """The server did not start with these settings."""


@contextmanager
def trial_server(settings: Mapping[str, object]) -> Iterator[tuple[Target, dict[str, object]]]:
    """With what the engine chose by itself. It takes no setting from the environment, such as a database."""
    admin_key = secrets.token_hex()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SALTGATE_")}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value is not None]
    with tempfile.TemporaryDirectory(prefix="saltgate-tune-") as folder:
        with (log := Path(folder) / "server.log").open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-c", *_SERVE, "--data-dir", folder, "--drain-seconds", "0", *flags],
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
    """From the line that says how the model runs."""
    weights = re.search(r"\b(int8|int4|fp8) weights", log)
    drafters = {"n-gram speculation": "ngram", "suffix speculation": "suffix", "speculation with": "draft"}
    speculative = next((name for words, name in drafters.items() if words in log), "off")
    return {"quantization": weights[1] if weights else "none", "speculative": speculative}


def _new_key(url: str, admin_key: str) -> str:
    with httpx.Client(
        base_url=f"{url}/admin/v1", headers={"authorization": f"Bearer {admin_key}"}, trust_env=False
    ) as client:
        tenant = client.post("/tenants", json={"name": _NAME}).raise_for_status().json()
        return str(client.post(f"/tenants/{tenant['id']}/keys", json={}).raise_for_status().json()["secret"])
