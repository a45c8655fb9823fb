"""The files of deploy/, as the programs that read them see them."""

import json
import re
import subprocess
from pathlib import Path

from saltgate.engine.process.supervisor import _FLUSH_SECONDS
from saltgate.gateway.server.stopping import _SETTLING_SECONDS

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/saltgate"
COMPOSE = DEPLOY / "compose"


def output_of(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def seconds_to_stop(drain_seconds, engines=1):
    """The longest that `saltgate serve` takes after SIGTERM."""
    return drain_seconds + _SETTLING_SECONDS + engines * _FLUSH_SECONDS


def instructions(keyword):
    """What follows each use of `keyword` in the Dockerfile."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


def image_environment():
    return dict(pair.split("=", 1) for pair in instructions("ENV")[-1].split())


def dashboard():
    return json.loads((COMPOSE / "grafana/dashboards/saltgate.json").read_text())


def dashboard_queries():
    return [target["expr"] for panel in dashboard()["panels"] for target in panel.get("targets", [])]
