"""An embedding model takes the shared settings that apply to it, and refuses others of its own."""

import pytest

from harness.encoders import write_embedder
from saltgate.engine.config import EngineConfig, TierConfig
from saltgate.engine.plans import config_for, locate, plan_of
from tests.support.commands import said


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


def test_shared_settings_are_left_to_the_models_that_generate(embedder):
    shared = {"tensor_parallel_size": 2, "draft_model": "small", "tiers": TierConfig(disk_tokens=None)}
    config = EngineConfig(model="m", threads=3, max_model_len=8192, **shared)
    applied = config_for(plan_of(locate(str(embedder))), config, own=["threads"])
    assert applied == EngineConfig(model="m", threads=3, max_model_len=128)


def test_a_tables_setting_is_refused_by_the_doctor_and_at_the_start(run, embedder, tmp_path):
    table = f'kv_cache_tokens = 4096\n[models.small]\nmodel = "{embedder}"\nmax_num_seqs = 4\n'
    (tmp_path / "saltgate.toml").write_text(table)
    assert "supported for embedding" in (output := run("doctor --port 0").output)
    assert "settings of small" not in output

    (tmp_path / "saltgate.toml").write_text(f"{table}disk_cache_tokens = 0\n")
    for command in ("doctor", "serve"):
        assert "disk_cache_tokens does not apply to a model for embedding" in said(
            run(f"{command} --port 0"), 1
        )


def test_a_stored_models_setting_is_refused(run, embedder):
    output = said(run(f"models add small --source {embedder} --setting speculative=off"), 1)
    assert "speculative does not apply to a model for embedding" in output
