"""The reconciler, with a Ray whose `init` fails as told."""

import pytest

from harness.programs import wait_for
from saltgate.gateway.cluster import reconciler_process
from saltgate.gateway.cluster.reconciler_process import ReconcilerConfig, ReconcilerProcess

STARTUP = """
import ray

def init(*arguments, **options):
    with open({tries!r}, "a") as tries:
        tries.write("x")
    raise {error}

ray.init = init
"""


@pytest.mark.parametrize(("error", "ends_a_start"), [("ConnectionAbortedError", False), ("ValueError", True)])
def test_only_a_crash_of_rays_client_server_is_waited_out(tmp_path, monkeypatch, error, ends_a_start):
    (tries := tmp_path / "tries").touch()
    (tmp_path / "sitecustomize.py").write_text(STARTUP.format(tries=str(tries), error=error))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(reconciler_process, "_RESTART_SECONDS", 0)
    with ReconcilerProcess(ReconcilerConfig("ray://127.0.0.1:1", "", "", 1, "json")) as reconciler:
        wait_for(lambda: len(tries.read_text()) > 1, 60)
        assert reconciler.has_failed == ends_a_start
