"""What a user installs works, from outside the checkout and with only its declared dependencies."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.checkpoints import SMOL_135M
from tests.support.console import Visitor
from tests.support.server import Server, bearer

pytestmark = [pytest.mark.packaging, pytest.mark.real_model, pytest.mark.timeout(1800)]

PIP = sys.executable, "-m", "pip"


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


def declared(requirements, extra="", found=None):
    """The installed distributions that `requirements` name, and all that those need in turn."""
    found = {} if found is None else found
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            for wanted in ("", *requirement.extras):
                if (key := (canonicalize_name(requirement.name), wanted)) not in found:
                    found[key] = distribution(requirement.name)
                    declared(found[key].requires or (), wanted, found)
    return [one for (_, wanted), one in found.items() if not wanted]


@pytest.fixture(scope="module")
def environment(repository, tmp_path_factory):
    """A new one with the declared dependencies alone. They are linked, so that none is installed twice."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    project = tomllib.loads((repository / "pyproject.toml").read_text())["project"]
    for dependency in declared(project["dependencies"]):
        files = {file for file in dependency.files if not {"..", "__pycache__"} & set(file.parts)}
        # One link does for a whole package, but several distributions may share another folder.
        whole = {file.parts[0] for file in files if file.parts[1:] == ("__init__.py",)}
        files = {file for file in files if file.parts[0] not in whole}
        bytecode = {file.with_name("__pycache__") for file in files if file.suffix == ".py"}
        for file in files | bytecode | whole:
            link, target = packages / file, dependency.locate_file(file)
            if target.exists() and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def serve_from(environment, repository, tmp_path):
    def install_and_ask(source, **env):
        pip = (*PIP, "--python", environment / "bin/python")
        run(*pip, "uninstall", "--yes", "saltgate")
        run(
            *pip,
            "install",
            "--no-compile",
            "--constraint",
            repository / "constraints.txt",
            source,
            env=os.environ | env,
        )
        model = "--model", SMOL_135M, "--device", "cpu", "--threads", 1
        with Server(tmp_path, *model, program=environment / "bin/saltgate", env={"PYTHONPATH": ""}) as server:
            body = {
                "model": SMOL_135M,
                "messages": [{"role": "user", "content": "What is the capital of France?"}],
            }
            headers = bearer(server.secret(r"Demo tenant key: (\S+)"))
            reply = server.http.post(
                "/v1/chat/completions", json=body | {"temperature": 0, "max_tokens": 12}, headers=headers
            )
            assert "Paris" in reply.json()["choices"][0]["message"]["content"]
            owner = Visitor(server)
            overview = owner.join(server.secret(r"(http\S+/console/join/\w+)"), email="owner@example.com")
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
def test_a_wheel_built_from_git(serve_from, repository, tmp_path):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{repository.as_uri()}")
    [wheel] = tmp_path.glob("saltgate-*.whl")
    assert {name.split("/")[0].split("-")[0] for name in ZipFile(wheel).namelist()} == {"saltgate"}
    assert "int8 weights, int8 keys, int8 values, C++ kernels (" in serve_from(wheel)


def test_an_install_without_a_compiler(serve_from, repository):
    assert "the C++ kernels were not built" in serve_from(repository, CXX="/no/such/compiler")
