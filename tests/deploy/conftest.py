import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.support.deployment import CHART, COMPOSE, output_of

HINTS = {
    "helm": "kubernetes-helm from conda-forge, or brew install helm",
    "docker-compose": "Docker's Compose plugin, or docker-compose from conda-forge",
    "prometheus": "prometheus from conda-forge, or brew install prometheus",
    "shellcheck": "apt-get install shellcheck, or brew install shellcheck",
    "systemd-analyze": "apt-get install systemd",
}


@pytest.fixture(scope="session")
def program(missing):
    return lambda name: shutil.which(name) or missing(name, HINTS[name])


@pytest.fixture(scope="session")
def helm_arguments():
    """The chart with the values that it requires, and others."""

    def arguments(**values):
        values = {"image": {"repository": "example/saltgate"}, "secretName": "secrets"} | values
        return [CHART, *(f"--set-json={key}={json.dumps(value)}" for key, value in values.items())]

    return arguments


@pytest.fixture(scope="session")
def render(program, helm_arguments):
    """The chart's objects by kind. Of the two Services, the last is kept."""

    def objects(release="saltgate", **values):
        text = output_of(program("helm"), "template", release, *helm_arguments(**values))
        return {one["kind"]: one for one in yaml.safe_load_all(text) if one}

    return objects


@pytest.fixture(scope="session")
def env_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    output_of(shutil.copy(COMPOSE / "make-env", folder))
    return folder / ".env"


@pytest.fixture(scope="session")
def compose(program, env_file):
    """The services, as Compose resolves them. That takes no Docker engine."""
    plugin = ["docker", "compose"]
    has_plugin = shutil.which("docker") and not subprocess.run(plugin, capture_output=True).returncode
    command = plugin if has_plugin else [program("docker-compose")]

    def services(*overlays, env_file=env_file):
        files = [f"--file={COMPOSE / name}" for name in ("compose.yaml", *overlays)]
        env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        text = output_of(*command, *files, f"--env-file={env_file}", "config", "--format=json", env=env)
        return json.loads(text)["services"]

    return services
