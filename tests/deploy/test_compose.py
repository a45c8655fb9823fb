import re
import subprocess
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from tests.support.deployment import (
    COMPOSE,
    ROOT,
    image_environment,
    instructions,
    output_of,
    seconds_to_stop,
)


def read(name):
    return yaml.safe_load((COMPOSE / name).read_text())


def test_the_scripts_pass_shellcheck(program):
    assert (
        output_of(program("shellcheck"), COMPOSE / "make-env", COMPOSE / "redis.sh", ROOT / ".ci/run") == ""
    )


def test_secrets_are_private_distinct_and_made_once(env_file):
    text = env_file.read_text()
    assert len(set(re.findall(r"=([0-9a-f]{48})\n", text))) == 4
    assert env_file.stat().st_mode & 0o777 == 0o600
    again = subprocess.run(env_file.with_name("make-env"), capture_output=True)
    assert (again.returncode, env_file.read_text()) == (1, text)


def test_no_secret_has_a_default(compose, env_file, tmp_path):
    text = env_file.read_text()
    for line in text.splitlines():
        (tmp_path / ".env").write_text(text.replace(line, ""))
        with pytest.raises(AssertionError, match=f"{line.partition('=')[0]} is missing a value"):
            compose(env_file=tmp_path / ".env")


def test_optional_secrets_reach_the_gateway_only_when_given(compose, env_file, tmp_path):
    (tmp_path / ".env").write_text(env_file.read_text() + "SALTGATE_STRIPE_KEY=sk_test_1\n")
    env = compose(env_file=tmp_path / ".env")["saltgate"]["environment"]
    assert (env["SALTGATE_STRIPE_KEY"], env["HF_TOKEN"]) == ("sk_test_1", None)


@pytest.mark.parametrize("overlays", [(), ["compose.sentinel.yaml"], ["compose.cluster.yaml"]])
def test_ports_are_published_on_loopback_and_the_stores_have_none(compose, overlays):
    hosts = {
        name: port["host_ip"] for name, one in compose(*overlays).items() for port in one.get("ports", [])
    }
    assert hosts == dict.fromkeys(("saltgate", "prometheus", "grafana"), "127.0.0.1")


def test_images_are_pinned_and_mounted_files_exist(compose):
    services = compose()
    assert all(re.search(r":v?\d+\.\d+", one["image"]) for one in services.values() if "build" not in one)
    mounts = [mount for one in services.values() for mount in one.get("volumes", [])]
    assert all(Path(one["source"]).exists() and one["read_only"] for one in mounts if one["type"] == "bind")
    build = services["saltgate"]["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()


def test_the_gateway_keeps_its_spool_finds_its_settings_and_has_time_to_stop(compose):
    gateway = compose()["saltgate"]
    assert {one["target"]: one["type"] for one in gateway["volumes"]} == {
        image_environment()["SALTGATE_DATA_DIR"]: "volume",
        f"{instructions('WORKDIR')[-1]}/saltgate.toml": "bind",
    }
    settings = tomllib.loads((COMPOSE / "saltgate.toml").read_text())
    grace = int(read("compose.yaml")["services"]["saltgate"]["stop_grace_period"].removesuffix("s"))
    assert grace > seconds_to_stop(settings["drain_seconds"], len(settings["model"]))


def test_each_address_is_a_service_on_a_shared_network(compose):
    services = compose()
    env = services["saltgate"]["environment"]
    [scraped] = read("prometheus.yaml")["scrape_configs"][0]["static_configs"][0]["targets"]
    [source] = read("grafana/datasources/prometheus.yaml")["datasources"]
    receiver = read("collector.yaml")["receivers"]["otlp"]["protocols"]["http"]["endpoint"]
    for caller, url, port in (
        ("saltgate", env["SALTGATE_DATABASE_URL"], 5432),
        ("saltgate", env["SALTGATE_REDIS_URL"], 6379),
        ("saltgate", env["SALTGATE_OTLP_ENDPOINT"], int(receiver.rpartition(":")[2])),
        ("prometheus", f"//{scraped}", int(env["SALTGATE_METRICS_PORT"])),
        ("grafana", source["url"], services["prometheus"]["ports"][0]["target"]),
    ):
        address = urlsplit(url)
        assert services[caller]["networks"].keys() & services[address.hostname]["networks"].keys()
        assert address.port == port


def test_the_collector_uses_just_what_it_defines():
    config = read("collector.yaml")
    traces = config.pop("service")["pipelines"]["traces"]
    assert traces == {kind: list(components) for kind, components in config.items()}


def test_the_cuda_overlay_builds_a_stage_that_exists_and_asks_for_gpus(compose):
    gateway = compose("compose.cuda.yaml")["saltgate"]
    assert f"${{BASE}} AS {gateway['build']['args']['DEVICE']}" in instructions("FROM")
    assert gateway["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
