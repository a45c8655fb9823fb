"""Schemathesis, on every route of the server's own description. FUZZ_EXAMPLES makes it go further."""

import os
import re
import subprocess
from pathlib import Path

from tests.support.server import MODEL, SALTGATE, serve_tiny
from tests.support.sweeps import sized

HOOKS = Path(__file__).parents[1] / "support/fuzzing_hooks.py"


def fuzz(server, folder, key, selection, examples):
    options = {
        "--header": f"Authorization: Bearer {key}",
        "--checks": "not_a_server_error",
        "--phases": "fuzzing",
        "--max-examples": os.environ.get("FUZZ_EXAMPLES", sized(examples, thorough=10)),
        "--seed": os.environ.get("FUZZ_SEED", "5"),
        "--generation-database": "none",
        "--suppress-health-check": "all",
        "--request-timeout": "120",
    }
    command = [SALTGATE.with_name("schemathesis"), "run", f"{server.url}/openapi.json", selection]
    command += [f"{name}={value}" for name, value in options.items()]
    env = os.environ | {"SCHEMATHESIS_HOOKS": str(HOOKS), "FUZZED_MODEL": MODEL, "NO_PROXY": "*"}
    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return int(re.search(r"Tested: (\d+)", run.stdout)[1])


def test_no_route_answers_500(tiny_model, tmp_path):
    with serve_tiny(tmp_path, tiny_model, "--max-model-len", 1024) as server:
        tenant = server.new_tenant()
        # The operator's routes come last, because they may suspend the tenant.
        tested = fuzz(server, tmp_path, tenant.secret, "--exclude-path-regex=^/(admin|metrics)", examples=4)
        served = {record["route"] for record in tenant.records()}
        tested += fuzz(
            server, tmp_path, server.admin_key, "--include-path-regex=^/(admin|metrics)", examples=3
        )
        assert tested == sum(map(len, server.http.get("/openapi.json").json()["paths"].values()))
        assert len(served) >= 4, served
        assert "Traceback" not in server.output
