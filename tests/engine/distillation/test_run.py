import signal
import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import pytest

from harness.checkpoints import write_checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.distillation import run as distillation
from saltgate.engine.distillation.workspace import RunRecord, opened
from saltgate.engine.errors import ModelError
from saltgate.engine.llm import LLM
from tests.support.commands import answer, said

QUESTIONS = [f"Is {number} odd?" for number in range(12)]
KILLED_IN_TRAINING = """
import os, signal, sys
from saltgate.gateway.cli import distill, saltgate

def report(self, stage, share, done):
    if done.startswith("step 5,"):
        os.kill(os.getpid(), signal.SIGKILL)

distill._ProgressLines.__call__ = report
saltgate(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_checkpoint(folder, max_position_embeddings=96)


def distill(model, folder, questions=QUESTIONS, **changes):
    conversations = [[{"role": "user", "content": one}] for one in questions]
    settings = {"seconds": 1e6, "most_bytes": 2**30, "report": lambda *_: None} | changes
    config = EngineConfig(model=str(model), device="cpu", threads=1)
    return distillation.distill(config, conversations, [], folder, **settings)


def test_a_killed_run_goes_on_and_gives_a_head_that_is_served(run, model, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(QUESTIONS))
    line = f"distill --model {model} --prompts prompts.txt --out head --device cpu --threads 1 --json"
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_TRAINING, *line.split()], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "head/config.json").exists()

    resumed = run(line)

    result = answer(resumed)
    assert "Writing replies" not in resumed.stderr
    assert "Training: step 1," not in resumed.stderr
    assert result["training_steps"] > 5
    assert result["held_out"]["replies"] == 2
    assert sorted(one.name for one in (tmp_path / "head").iterdir()) == ["config.json", "model.safetensors"]
    assert {one.name for one in (tmp_path / "data").iterdir()} <= {"weights"}
    assert "holds a finished head" in said(run(line), 1)
    served = LLM(model, draft_model=str(tmp_path / "head"), device="cpu", threads=1, kv_cache_tokens=256)
    assert "EAGLE-3" in served.description


def test_the_time_is_divided_between_replies_and_training(model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "saltgate.engine.distillation.budget.time", SimpleNamespace(monotonic=count().__next__)
    )
    ends = {}

    result = distill(model, tmp_path, seconds=100, report=lambda stage, share, _: ends.update({stage: share}))

    assert ends["Replying to held-out prompts"] < 0.3
    assert 0.56 <= ends["Writing replies"] < ends["Reading the vocabulary"] < 0.7
    assert 0.9 < ends["Training"] <= 1
    assert result.seconds <= 105


def test_no_more_states_are_kept_than_the_disk_may_hold(model, tmp_path):
    row_bytes = 4 * 64 * 2

    result = distill(model, tmp_path, most_bytes=200 * row_bytes)

    assert 0 < result.tokens < 200 + 48


def test_a_run_without_time_says_so_and_leaves_no_cut_replies_to_measure_on(model, tmp_path):
    with pytest.raises(ModelError, match=r"more (time|minutes)"):
        distill(model, tmp_path, seconds=1e-9)
    stages = set()

    distill(model, tmp_path, most_bytes=10**5, report=lambda stage, *_: stages.add(stage))

    assert "Replying to held-out prompts" in stages


def test_one_prompt_is_too_few(model, tmp_path):
    with pytest.raises(ModelError, match="no prompt is left to train on"):
        distill(model, tmp_path, ["Hello", "Hello"])


@pytest.mark.parametrize("name", ["notes.txt", "unfinished/notes.txt", "unfinished/run.json"])
def test_a_folder_with_other_files_is_left_alone(model, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("mine")

    with pytest.raises(ModelError, match="holds other files"):
        distill(model, tmp_path)

    assert [one for one in tmp_path.rglob("*") if one.is_file()] == [path]
    assert path.read_text() == "mine"


def test_a_folder_is_for_one_run_of_one_model_and_its_prompts(model, tiny_model, tmp_path):
    with opened(tmp_path, RunRecord(str(model), "other prompts")) as workspace:
        workspace.save_record()
        with pytest.raises(ModelError, match="another run is writing"):
            distill(model, tmp_path)
    with pytest.raises(ModelError, match="from other prompts"):
        distill(model, tmp_path)
    with pytest.raises(ModelError, match=f"unfinished head for {model}"):
        distill(tiny_model, tmp_path)
