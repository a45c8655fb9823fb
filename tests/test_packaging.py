"""What a user installs works, from outside the checkout and with only its declared dependencies."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from harness.checkpoints import SMOL_135M
from tests.support.console import Visitor
from tests.support.server import Server, bearer

pytestmark = [pytest.mark.packaging, pytest.mark.real_model, pytest.mark.timeout(1800)]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory, pytestconfig, missing):
    """The working tree as a new git repository, so that uncommitted changes are tested too."""
    if not shutil.which("git"):
        missing("git", "apt-get install git")
    folder = tmp_path_factory.mktemp("repository")
    git = (
        "git",
        "--git-dir",
        folder / ".git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
    )
    run("git", "init", folder)
    run(*git, "--work-tree", pytestconfig.rootpath, "add", "--all")
    run(*git, "--work-tree", folder, "commit", "--no-gpg-sign", "--message", "Snapshot")
    run("git", "-C", folder, "reset", "--hard")
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The bin folder of a new environment. It is shared, so that torch is installed only once."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    yield folder / "bin"
    shutil.rmtree(folder)


@pytest.fixture
def serve_from(programs, repository, tmp_path):
    def install_and_ask(source, **env):
        run(programs / "pip", "uninstall", "--yes", "saltgate")
        constraints = ("--constraint", repository / "constraints.txt")
        run(programs / "pip", "install", "--no-compile", *constraints, source, env=os.environ | env)
        with Server(
            tmp_path, "--model", SMOL_135M, "--device", "cpu", program=programs / "saltgate"
        ) as server:
            body = {
                "model": SMOL_135M,
                "messages": [{"role": "user", "content": "What is the capital of France?"}],
            }
            headers = bearer(server.printed(r"Demo tenant key: (\S+)"))
            reply = server.http.post(
                "/v1/chat/completions", json=body | {"temperature": 0, "max_tokens": 12}, headers=headers
            )
            assert "Paris" in reply.json()["choices"][0]["message"]["content"]
            owner = Visitor(server)
            overview = owner.join(server.printed(r"(http\S+/console/join/\w+)"), email="owner@example.com")
            assets = re.findall(r'"/console(/static/[^"#]+)', overview.html)
            assert "plotly" in "".join(assets)
            assert {owner.http.get(path).status_code for path in set(assets)} == {200}
            return server.printed(r"Serving \S+ on (.*)")

    return install_and_ask


@pytest.fixture
def compiler(missing):
    if not shutil.which("c++"):
        missing("A C++ compiler", "apt-get install g++ python3-dev")


@pytest.mark.usefixtures("compiler")
def test_a_wheel_built_from_git(serve_from, programs, repository, tmp_path):
    run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{repository.as_uri()}")
    [wheel] = tmp_path.glob("saltgate-*.whl")
    assert "int8 weights, C++ kernels (" in serve_from(wheel)


def test_an_install_without_a_compiler(serve_from, repository):
    assert "the C++ kernels were not built" in serve_from(repository, CXX="/no/such/compiler")
