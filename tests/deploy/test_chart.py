import re
import tomllib

import pytest
import yaml

from tests.support.deployment import (
    CHART,
    ROOT,
    image_environment,
    instructions,
    output_of,
    seconds_to_stop,
)

RAY = {"enabled": True}


@pytest.fixture(scope="module")
def objects(render):
    return render(ray=RAY)


def pods_of(objects):
    ray = objects["RayCluster"]["spec"]
    owners = {
        "gateway": objects["StatefulSet"]["spec"],
        "migration": objects["Job"]["spec"],
        "head": ray["headGroupSpec"],
        "worker": ray["workerGroupSpecs"][0],
    }
    return {name: owner["template"]["spec"] for name, owner in owners.items()}


def env_of(pod):
    return {one["name"]: one for one in pod["containers"][0].get("env", [])}


@pytest.mark.parametrize("values", [{}, {"ray": RAY, "ingress": {"host": "llm.example.com"}}])
def test_it_lints(program, helm_arguments, values):
    assert "0 chart(s) failed" in output_of(program("helm"), "lint", "--strict", *helm_arguments(**values))


def test_its_default_tag_is_this_release():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_it_names_the_ray_that_the_image_has(objects):
    assert f"ray=={objects['RayCluster']['spec']['rayVersion']}" in (ROOT / "constraints.txt").read_text()


def test_without_ray_nothing_needs_kuberay(render):
    objects = render()
    assert set(objects) == {"Secret", "Service", "StatefulSet", "Job", "PodDisruptionBudget"}
    assert "SALTGATE_RAY_ADDRESS" not in env_of(objects["StatefulSet"]["spec"]["template"]["spec"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"secretName": ""}, "set secretName"),
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"gateway": {"replica": 2}}, "replica"),
        ({"settings": {"port": 80}}, "use service.port"),
        ({"settings": {"database_url": "sqlite:///x"}}, "SALTGATE_DATABASE_URL in the Secret"),
        ({"settings": {"drain-seconds": 300}}, "drain-seconds"),
        ({"settings": {"ray_address": "ray://other:10001"}, "ray": RAY}, "ray.enabled sets it"),
        ({"ingress": {"tlsSecretName": "tls"}}, "set ingress.host"),
    ],
)
def test_it_refuses_values_that_would_not_take_effect(render, values, message):
    with pytest.raises(AssertionError, match=f"(?s)Error.*{message}"):
        render(**values)


def test_settings_reach_the_file_as_given_and_restart_the_gateways(render, objects):
    settings = {
        "disk_cache_tokens": 20_000_000,
        "drain_seconds": 0,
        "model": ["a b", 'c"<d>'],
        "models": {"org/big.1": {"aliases": ["x", "é"], "memory_share": 0.5}, "plain": {}},
    }
    changed = render(settings=settings)
    written = tomllib.loads(changed["Secret"]["stringData"]["saltgate.toml"])
    assert repr(written) == repr(settings)  # 30 is not 30.0
    before, after = (one["StatefulSet"]["spec"]["template"]["metadata"] for one in (objects, changed))
    assert before != after


@pytest.mark.parametrize(
    ("settings", "engines"),
    [({}, 1), ({"model": "a", "models": {"b": {}}}, 2), ({"model": ["a", "b", "c"]}, 3)],
)
def test_a_gateway_has_time_to_drain_and_stop(render, settings, engines):
    objects = render(settings=settings | {"drain_seconds": 600}, gateway={"preStopSeconds": 45})
    pod = objects["StatefulSet"]["spec"]["template"]["spec"]
    assert pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "45"]
    assert pod["terminationGracePeriodSeconds"] > 45 + seconds_to_stop(600, engines)


def test_the_spool_outlives_its_pod_and_the_settings_are_found(objects):
    [claim] = objects["StatefulSet"]["spec"]["volumeClaimTemplates"]
    [container] = pods_of(objects)["gateway"]["containers"]
    paths = {one["name"]: one["mountPath"] for one in container["volumeMounts"]}
    assert paths[claim["metadata"]["name"]] == image_environment()["SALTGATE_DATA_DIR"]
    assert paths["settings"] == instructions("WORKDIR")[-1]


def test_every_pod_is_confined_and_can_write_where_it_must(objects):
    for pod in pods_of(objects).values():
        [container] = pod["containers"]
        assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False
        assert ["{runAsUser}:{runAsGroup}".format(**pod["securityContext"])] == instructions("USER")
        assert container["securityContext"]["readOnlyRootFilesystem"]
        paths = {one["mountPath"] for one in container["volumeMounts"]}
        assert paths >= {"/tmp", "/dev/shm", *instructions("VOLUME")}


def test_each_pod_gets_only_the_secrets_that_it_needs(objects):
    pods = pods_of(objects)
    assert [name for name, pod in pods.items() if "envFrom" in pod["containers"][0]] == ["gateway"]
    assert [list(env_of(pods[name])) for name in ("migration", "head", "worker")] == [
        ["SALTGATE_DATABASE_URL"],
        ["RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "GRPC_ENABLE_FORK_SUPPORT"],
        ["RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "HF_TOKEN"],
    ]
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
        assert env_of(pods["gateway"])[name] == env_of(pods["head"])[name]


def test_the_migration_needs_nothing_that_is_installed_after_it(objects):
    job = objects["Job"]
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-install,pre-upgrade"
    assert all("emptyDir" in volume for volume in pods_of(objects)["migration"]["volumes"])
    selector = objects["Service"]["spec"]["selector"].items()
    assert selector <= objects["StatefulSet"]["spec"]["template"]["metadata"]["labels"].items()
    assert not selector <= job["spec"]["template"]["metadata"]["labels"].items()


def test_gateways_find_the_head_under_a_long_release_name(render):
    objects = render("r" * 53, ray=RAY)
    name, head = objects["RayCluster"]["metadata"]["name"], objects["RayCluster"]["spec"]["headGroupSpec"]
    service, port = f"{name}-head-svc", head["rayStartParams"]["ray-client-server-port"]
    assert re.fullmatch(r"[a-z][a-z0-9-]{,50}", service)
    assert env_of(pods_of(objects)["gateway"])["SALTGATE_RAY_ADDRESS"]["value"] == f"ray://{service}:{port}"
    assert objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"] == {"ray.io/cluster": name}


def test_ray_is_probed_where_it_listens(objects):
    ray = objects["RayCluster"]["spec"]
    for group in ray["headGroupSpec"], *ray["workerGroupSpecs"]:
        [container] = group["template"]["spec"]["containers"]
        ports = {one["name"]: str(one["containerPort"]) for one in container["ports"]}
        probed = {ports[container[f"{kind}Probe"]["tcpSocket"]["port"]] for kind in ("liveness", "readiness")}
        assert probed <= set(group["rayStartParams"].values())


def test_workers_take_a_volume_and_the_gateways_folder_of_models(render):
    volume, mount = {"hostPath": {"path": "/fast"}}, {"name": "models", "mountPath": "/models"}
    models = {"name": "models", "persistentVolumeClaim": {"claimName": "models"}}
    ray = RAY | {"workers": {"volume": volume}}
    pods = pods_of(render(ray=ray, extraVolumes=[models], extraVolumeMounts=[mount]))
    assert {"name": "data"} | volume in pods["worker"]["volumes"]
    for pod in pods["gateway"], pods["worker"]:
        assert models in pod["volumes"]
        assert mount in pod["containers"][0]["volumeMounts"]
