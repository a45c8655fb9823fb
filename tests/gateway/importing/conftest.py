import json

import pytest
import yaml

from saltgate.gateway.importing.litellm.providers import PROVIDERS
from tests.support.commands import answer
from tests.support.litellm import deployment


@pytest.fixture(autouse=True)
def _own_variables(monkeypatch):
    for provider in PROVIDERS.values():
        for name in (*provider.key_variables, *provider.url_variables):
            monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("RENTED_KEY", "secret-of-rented")


@pytest.fixture
def imported(run, tmp_path):
    """Imports a config and exports that are given as values, and returns the report."""

    def imported(*exports, options="", **config):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"model_list": [deployment()]} | config))
        (tmp_path / "export.json").write_text("\n".join(map(json.dumps, exports or [[]])))
        return answer(run(f"import litellm config.yaml export.json {options}"))

    return imported


@pytest.fixture
def tenants(run):
    """Each tenant by its name, with its keys by theirs."""

    def with_keys(tenant):
        return tenant | {"keys": {one["name"]: one for one in answer(run(f"keys list {tenant['id']}"))}}

    return lambda: {one["name"]: with_keys(one) for one in answer(run("tenants list"))}
