"""Models from a hub on loopback."""

import json

import pytest

from harness.encoders import WIDTH, write_embedder
from saltgate.engine import ModelError
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.checkpoints.hub import HubRepository
from saltgate.engine.models.families import locate_model
from saltgate.engine.plans import locate, plan_of
from saltgate.engine.text.template import read_templates
from saltgate.gateway.cli.models import _combined
from tests.support.hub import NEW, OLD, files_in, running_hub

OTHER_COPIES = "consolidated.safetensors", "original/model.safetensors", "metal/model.bin"
SHARDS = {"model-1.safetensors": b"one", "model-2.safetensors": b"two"}
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    files = {name: (tiny_model / name).read_bytes() for name in ("config.json", "tokenizer.json")}
    files |= SHARDS | {"model.safetensors.index.json": INDEX, "modeling.py": b"raise SystemExit"}
    files |= {"additional_chat_templates/tool_use.jinja": b"tools"}
    files |= dict.fromkeys(OTHER_COPIES, b"unused")
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.commits = {
            OLD: files | {"chat_template.jinja": b"old"},
            NEW: files | {"chat_template.jinja": b"new"},
        }
        yield hub


@pytest.mark.parametrize("missing", [{}, {"x-error-code": "EntryNotFound"}], ids=["mirror", "hub"])
def test_shards_and_templates_are_fetched_by_name_and_once(hub, missing):
    hub.missing = missing
    checkpoint = locate_model("team/model")
    assert {file.name: file.read_bytes() for file in checkpoint.weight_files()} == SHARDS
    assert read_templates(checkpoint) == {"default": "new", "tool_use": "tools"}
    assert not [name for name in hub.asked if name.startswith("/") or name.endswith(".py")]
    assert not set(hub.asked) & set(OTHER_COPIES)
    hub.asked.clear()
    assert locate_model("team/model").folder == checkpoint.folder
    assert hub.asked == []


@pytest.mark.parametrize("revision", [OLD, "v1"])
def test_a_revision_can_be_pinned(hub, revision):
    locate_model("team/model")
    tokenizer = Checkpoint.locate(f"team/model@{revision}", weights=False)
    assert read_templates(tokenizer)["default"] == "old"
    assert not any(file.exists() for file in tokenizer.weight_files())
    assert all(file.exists() for file in locate_model(f"team/model@{revision}").weight_files())
    assert read_templates(locate_model("team/model"))["default"] == "new"


def test_a_pinned_model_is_served_under_its_id(tmp_path, monkeypatch):
    monkeypatch.setattr("saltgate.gateway.cli.models.model_tables", dict)
    (folder := tmp_path / "run@3").mkdir()
    models = _combined(["team/model@v1", str(folder)], [], outranks_tables=True)
    assert [(one.name, one.source) for one in models] == [("team/model", "team/model@v1"), (str(folder),) * 2]


def test_a_file_that_could_not_be_fetched_is_not_taken_for_absent(hub):
    hub.refused = {"chat_template.jinja"}
    with pytest.raises(ModelError, match=r"downloading it failed: .*403"):
        Checkpoint.locate("team/model", weights=False)
    hub.refused = set()
    assert read_templates(Checkpoint.locate("team/model", weights=False))["default"] == "new"


@pytest.mark.parametrize("file", ["generation_config.json", "model-1.safetensors"])
def test_files_of_two_commits_are_never_mixed(hub, file):
    hub.refs["main"], hub.moves_after = OLD, {file: {"main": NEW}}
    with pytest.raises(ModelError, match="changed during its download"):
        locate_model("team/model")
    assert read_templates(locate_model("team/model"))["default"] == "new"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("team/gated", "team/gated is gated: accept its terms on the hub and set HF_TOKEN"),
        ("team/absent", "team/absent is neither a folder nor a model on the hub"),
        ("team/model@v9", "team/model@v9 is neither a folder nor a model on the hub"),
        ("team/model@", "needs a commit, a tag or a branch"),
        ("team/model@v1", "model_type 'own' is not supported"),
    ],
)
def test_it_is_refused_in_one_line_before_any_weights_or_code_are_fetched(hub, model, message):
    hub.commits[OLD]["config.json"] = b'{"model_type": "own"}'
    with pytest.raises(ModelError, match=message):
        locate_model(model)
    assert not [name for name in hub.asked if name.endswith((".safetensors", ".py"))]


def test_nvfp4_is_refused_before_any_weights_are_fetched(hub):
    hub.commits[NEW]["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}'
    with pytest.raises(ModelError, match="NVFP4"):
        locate_model("team/model")
    assert not [name for name in hub.asked if name.endswith(".safetensors")]


@pytest.fixture
def embedder(hub, tmp_path):
    """The files of an embedding model, which the hub has in place of the other."""
    folder = write_embedder(tmp_path / "own", dense=[{"in_features": WIDTH, "out_features": 8}])
    hub.commits[NEW] = files_in(folder)
    return hub.commits[NEW]


@pytest.mark.parametrize("cached", [[], ["config.json", "tokenizer.json", "model.safetensors"]])
def test_modules_are_fetched_once_even_if_transformers_filled_the_cache(hub, embedder, cached):
    HubRepository("team/model").fetch(cached)
    checkpoint = locate("team/model")
    assert plan_of(checkpoint).dimensions == 8
    assert (checkpoint.folder / "2_Dense/model.safetensors").exists()
    hub.asked.clear()
    locate("team/model")
    assert hub.asked == []


def test_an_unknown_module_is_refused_before_any_weights_are_fetched(hub, embedder):
    embedder["modules.json"] = embedder["modules.json"].replace(b"models.Normalize", b"models.LayerNorm")
    with pytest.raises(ModelError, match="it has a LayerNorm module"):
        locate("team/model")
    assert not [name for name in hub.asked if name.endswith(".safetensors")]


def test_the_hub_is_asked_only_once_for_modules_that_it_lacks(hub, embedder):
    del embedder["modules.json"]
    hub.missing = {"x-error-code": "EntryNotFound", "x-repo-commit": NEW}
    locate("team/model")
    hub.asked.clear()
    assert (locate("team/model").kind, hub.asked) == ("embedding", [])
