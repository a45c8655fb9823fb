import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness.network import can_have_own_network

pytestmark = pytest.mark.skipif(not can_have_own_network(), reason="network namespaces are not allowed here")

SAMPLE = """
import os, time, pytest

@pytest.fixture(scope="module")
def network():
    return os.readlink("/proc/self/ns/net")

def test_outside(network):
    assert network == os.environ["OUTER_NETWORK"]

@pytest.mark.own_network
class TestInside:
    def test_passes(self, network):
        assert network != os.environ["OUTER_NETWORK"]

    def test_fails(self):
        print("some output")
        assert 1 + 1 == 3

    def test_skips(self):
        pytest.skip("for a reason")

    @pytest.mark.timeout(0.2)
    def test_hangs(self):
        time.sleep(60)

    def test_crashes(self):
        os._exit(7)

    def test_runs_after_a_crash(self, network):
        assert network != os.environ["OUTER_NETWORK"]
"""


def output_of(folder, *arguments):
    env = {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_ADDOPTS": "",  # it may have options that only our own conftest knows
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_timeout,xdist.plugin",
        "OUTER_NETWORK": str(Path("/proc/self/ns/net").readlink()),
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True).stdout


@pytest.mark.own_network
def test_fixtures_and_their_servers_have_only_loopback(postgres):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("lo", "e", "w"))] == ["lo"]
    assert postgres.new_database().startswith("postgresql://postgres@127.0.0.1")


@pytest.mark.parametrize("workers", ["0", "1"])
def test_every_outcome_is_reported(tmp_path, workers):
    (tmp_path / "conftest.py").write_text("pytest_plugins = ['tests.support.own_network']")
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    output = output_of(tmp_path, "-m", "pytest", "-ra", "-n", workers, "--dist", "loadgroup")
    assert "3 failed, 3 passed, 1 skipped" in output
    for words in ("assert (1 + 1) == 3", "some output", "for a reason", "Timeout", "ended with status 7"):
        assert words in output


def test_a_script_restarts_itself_in_a_namespace(tmp_path):
    script = (
        "import os, sys, harness.network as network; network.restart_in_own_network();"
        "print(sys.argv[1], os.readlink('/proc/self/ns/net') != os.environ['OUTER_NETWORK'])"
    )
    assert output_of(tmp_path, "-c", script, "argument") == "argument True\n"
