"""Every setting, command and metric that deploy/ and its page name is one that the product has."""

import re
import shlex
import tomllib

import click
import pytest
import yaml

from saltgate.gateway.cli import saltgate
from saltgate.gateway.cli.settings import SECRETS, Setting
from saltgate.gateway.telemetry import metrics
from tests.support.deployment import CHART, DEPLOY, ROOT, dashboard, dashboard_queries

FILES = [path for path in DEPLOY.rglob("*") if path.is_file() and not path.name.endswith((".env", ".backup"))]
PAGE = (ROOT / "docs/deploying.md").read_text()
TEXT = "\n".join([PAGE, *(path.read_text() for path in FILES)])
OPTIONS = saltgate.commands["serve"].params
KEYS = {one.name for one in OPTIONS if isinstance(one, Setting)} | SECRETS | {"models", "upstreams"}
METRIC = r"\b(?:saltgate|gen_ai_server)_\w+"


def labels_of(metric):
    labels = metrics._registry._names_to_collectors[metric]._labelnames
    return {*labels, "instance", *["le"] * metric.endswith("_bucket")}


@pytest.mark.parametrize("variable", sorted(set(re.findall(r"SALTGATE_[A-Z_]+", TEXT))))
def test_a_variable_is_read(variable):
    assert variable in {one.envvar for one in OPTIONS} | {f"SALTGATE_{name.upper()}" for name in SECRETS}


@pytest.mark.parametrize("folder", ["compose", "systemd"])
def test_a_file_of_settings_is_read(folder):
    file = DEPLOY / folder / "saltgate.toml"
    serve = saltgate.commands["serve"].make_context("serve", [f"--config={file}"], click.Context(saltgate))
    assert serve.params["drain_seconds"] == tomllib.loads(file.read_text())["drain_seconds"]


def test_the_charts_settings_exist():
    refused = re.findall(
        r'(?:^  |\$reasons )"(\w+)" "', (CHART / "templates/_settings.tpl").read_text(), re.M
    )
    assert {"port", "ray_address"} <= set(refused) <= KEYS
    for values in (CHART / "values.yaml").read_text(), *re.findall(r"```yaml\n(.*?)```", PAGE, re.S):
        assert yaml.safe_load(values).get("settings", {}).keys() <= KEYS


def test_the_pages_values_render(render):
    examples = [yaml.safe_load(one) for one in re.findall(r"```yaml\n(.*?)```", PAGE, re.S)]
    assert ["RayCluster" in render(**values) for values in examples] == [False, True]


def command_lines():
    in_files = re.findall(r"args: \[(\w+)\]", TEXT) + re.findall(r"ExecStart=\S+ (.*)", TEXT)
    in_page = re.findall(r"(?:`|-- |/bin/|saltgate )saltgate ((?!saltgate )[a-z][^`#\n]*)", PAGE)
    return sorted({*in_files, *in_page})


@pytest.mark.parametrize("line", command_lines())
def test_a_command_exists_with_its_flags(line):
    command, words = saltgate, shlex.split(line)
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    flags = {flag for one in command.params for flag in one.opts}
    assert {word for word in words if word.startswith("--")} <= flags


@pytest.mark.parametrize("metric", sorted(set(re.findall(METRIC, TEXT))))
def test_a_metric_is_exported(metric):
    assert metric in metrics._registry._names_to_collectors


@pytest.mark.parametrize("query", dashboard_queries())
def test_a_query_uses_its_metrics_labels(query):
    grouped = {label for labels in re.findall(r"by \((.*?)\)", query) for label in labels.split(", ")}
    for metric, matchers in re.findall(rf"({METRIC})(\{{.*?\}})?", query):
        assert grouped | set(re.findall(r'(\w+)[!=]~?=?"', matchers)) <= labels_of(metric)


def test_a_legend_uses_the_labels_that_its_query_keeps():
    for target in (target for panel in dashboard()["panels"] for target in panel.get("targets", [])):
        kept = ", ".join(re.findall(r"by \((.*?)\)", target["expr"])).split(", ")
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(kept)


def test_the_models_to_choose_from_are_a_label():
    [query] = (one["query"] for one in dashboard()["templating"]["list"] if one["name"] == "model")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", query).groups()
    assert label in labels_of(metric)
