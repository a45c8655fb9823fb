"""The keeper, with a stand-in for Ray that fails as told."""

import pytest

from gateway.server.pools import keeper_process
from gateway.server.pools.keeper_process import KeeperProcess, Orders
from harness.programs import wait_for

RAY = """
def init(*arguments, **options):
    with open({tries!r}, "a") as tries:
        tries.write("x")
    raise {error}
"""


@pytest.mark.parametrize(("error", "ends_a_start"), [("ConnectionAbortedError", False), ("ValueError", True)])
def test_only_a_crash_of_rays_client_server_is_waited_out(tmp_path, monkeypatch, error, ends_a_start):
    (tries := tmp_path / "tries").touch()
    (package := tmp_path / "ray").mkdir()
    (package / "__init__.py").write_text(RAY.format(tries=str(tries), error=error))
    (package / "exceptions.py").write_text("RayError = Exception")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(keeper_process, "_RESTART_SECONDS", 0)
    with KeeperProcess(Orders("ray://127.0.0.1:1", "", "", 1, "json")) as keeper:
        wait_for(lambda: len(tries.read_text()) > 1, 60)
        assert keeper.has_failed == ends_a_start
