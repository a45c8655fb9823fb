import json
import re
import tomllib

from tests.support.deployment import ROOT, image_environment, instructions

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_context_is_what_the_build_needs_and_no_more():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    [package] = PROJECT["tool"]["scikit-build"]["wheel"]["packages"]
    linked = [one.resolve().name for one in (ROOT / package).iterdir() if one.is_symlink()]
    folders = package.partition("/")[0], *linked
    needed = {*folders, PROJECT["project"]["readme"], "pyproject.toml", "constraints.txt", "CMakeLists.txt"}
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == needed


def test_its_extra_exists():
    [extra] = re.findall(r"--extra (\w+)", " ".join(instructions("RUN")))
    assert extra in PROJECT["project"]["optional-dependencies"]


def test_it_serves_as_a_user_whom_kubernetes_can_tell_from_root():
    assert instructions("USER") == ["10001:10001"]
    [entry_point], [command] = instructions("ENTRYPOINT"), instructions("CMD")
    assert json.loads(entry_point) + json.loads(command) == ["tini", "--", "saltgate", "serve"]


def test_all_that_it_writes_is_in_its_volume():
    [volume], env = instructions("VOLUME"), image_environment()
    assert all(env[name].startswith(volume) for name in ("SALTGATE_DATA_DIR", "HOME", "HF_HOME"))


def test_it_reports_no_usage():
    env = image_environment()
    assert (env["RAY_USAGE_STATS_ENABLED"], env["HF_HUB_DISABLE_TELEMETRY"]) == ("0", "1")
