"""What a pipeline's stages compute together. They are all in this process here, which starts far sooner."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from harness.checkpoints import FAMILIES, write_checkpoint
from harness.heads import write_head
from harness.towers import write_tower_checkpoint
from saltgate.engine import LLM, ModelError, SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.distributed import sources
from saltgate.engine.distributed.pipeline.pages import JoinedPages
from saltgate.engine.distributed.pipeline.stages import Stages
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.families import read_plan
from saltgate.engine.models.stages import stage_layers
from saltgate.engine.plans import config_for, locate, plan_of
from saltgate.engine.sampling_params import OutputConstraint
from tests.engine.distributed.test_ranks import GREEDY, PROMPT
from tests.engine.vision.test_engine import CHAT
from tests.support.heads import with_head

HYBRID = "linear_attention", "full_attention", "linear_attention", "full_attention"
SHARING = ("sliding_attention", "full_attention") * 3  # the last two use the caches of the two before
SMALL = {
    "threads": 1,
    "kv_cache_tokens": 512,
    "max_num_batched_tokens": 32,
    "device": "cpu",
    "dtype": "bfloat16",
}


class InOneProcess(ModelSource):
    """The last stage, which computes the earlier ones itself as soon as a step is sent."""

    def __init__(self, config, remote):
        super().__init__(config)
        self._earlier = [ModelSource(config, stage=at) for at in range(config.pipeline_parallel_size - 1)]
        self.stages = Stages(None)

    def start_stages(self):
        pass

    def runner_with(self, model, page_counts):
        earlier = [one.runner_with(one.load(), page_counts) for one in self._earlier]
        for one in earlier:
            one.model.feature_layers = model.feature_layers

        def send(rows, indices, then):
            for one in earlier:
                rows = one.model.for_next_stage(one.forward(rows, indices), rows)
            return lambda: then(rows)

        runner = super().runner_with(model, page_counts)
        runner.earlier_stages = SimpleNamespace(
            send=send, slowest_seconds=0, waited_seconds=0, runners=earlier
        )
        return runner


@pytest.fixture
def in_one_process(monkeypatch):
    monkeypatch.setattr(sources, "LastStageSource", InOneProcess)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def written(family, *layer_types):
        changes = (
            {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)} if layer_types else {}
        )
        return write_checkpoint(tmp_path_factory.mktemp(family), family=family, **changes)

    return written


def replies(llm, sampling, prompts=(PROMPT, PROMPT[5:70], [1], PROMPT[:100], [2, 3])):
    return [one.choices for one in llm.generate(list(prompts), sampling)]


@pytest.mark.parametrize("family", FAMILIES | {"gemma4_text": {}})
def test_every_family_gives_the_very_logprobs_of_one_stage(checkpoint, family, in_one_process):
    model = checkpoint(family, *SHARING) if family == "gemma4_text" else checkpoint(family)
    one, two = (LLM(model, pipeline_parallel_size=size, **SMALL) for size in (1, 2))
    sampling = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=1)
    assert replies(two, sampling) == replies(one, sampling)
    [first] = two._core._runner.earlier_stages.runners
    assert first._graphs._by_size, "its steps are not replayed"
    assert not hasattr(first.model, "head")


@pytest.mark.parametrize(
    "settings",
    [
        {"n": 3, "seed": 1, "presence_penalty": 1, "repetition_penalty": 1.3},
        {"echo": True, "logprobs": 2, "temperature": 0},
        {"seed": 2, "constraint": OutputConstraint("regex", "[a-c ]{60}")},
    ],
)
def test_sampling_is_as_on_one_stage_through_preemption(checkpoint, in_one_process, settings):
    # With a grammar, each sequence takes so many states that too few would run at once to be preempted.
    model = checkpoint("qwen3_5_text", *(["full_attention"] * 4 if "constraint" in settings else HYBRID))
    tight = SMALL | {"kv_cache_tokens": 208}
    one = LLM(model, speculative="off", **SMALL)
    three = LLM(model, pipeline_parallel_size=3, pipeline_layer_partition="1,2,1", **tight)
    sampling, prompts = SamplingParams(max_tokens=40, **settings), (PROMPT[:90], PROMPT[5:95], [1])
    assert replies(three, sampling, prompts) == replies(one, sampling, prompts)
    assert three._core.scheduler.preemptions


def test_an_image_has_embeddings_for_the_layers_of_a_later_stage(tmp_path, in_one_process):
    folder = write_tower_checkpoint(tmp_path, "qwen3_vl")
    one, two = (LLM(folder, pipeline_parallel_size=size, threads=1, device="cpu") for size in (1, 2))
    sampling = SamplingParams(max_tokens=8, temperature=0, logprobs=1)
    assert two.chat(CHAT, sampling).choices == one.chat(CHAT, sampling).choices


def test_a_heads_features_pass_through_stages_beside_an_images_embeddings(tmp_path, in_one_process):
    folder = write_tower_checkpoint(tmp_path, "qwen3_vl")
    target = read_plan(Checkpoint(folder))
    head = write_head(
        tmp_path / "head", layer={"vocab_size": target.vocab_size}, target_hidden_size=target.hidden_size
    )

    def outputs_with(stages):
        llm, steps = with_head(folder, head, pipeline_parallel_size=stages), []
        llm._core._runner.on_states = lambda _spans, outputs: steps.append(outputs.clone())
        llm.chat(CHAT, SamplingParams(max_tokens=1))
        return torch.cat(steps)

    alone = outputs_with(1)
    assert alone.shape[1] == 4 * target.hidden_size
    torch.testing.assert_close(outputs_with(2), alone, atol=1e-4, rtol=0)


def test_a_draft_model_drafts_for_micro_batches(tiny_model, in_one_process):
    llm = LLM(tiny_model, pipeline_parallel_size=2, draft_model=str(tiny_model), **SMALL)
    llm._core._speculator.drafter.cost = 0.01  # a model is too dear to draft for itself
    assert replies(llm, GREEDY) == replies(LLM(tiny_model, speculative="off", **SMALL), GREEDY)
    assert all(one.accepted_tokens for one in llm.generate([PROMPT, [1]], GREEDY))


def test_layers_that_share_a_cache_stay_in_one_stage(checkpoint):
    config = EngineConfig(model="", pipeline_parallel_size=2, pipeline_layer_partition="3,3")
    with pytest.raises(
        ModelError, match=r"at layer 3, which would part layers that share a cache.* layer 1, 2$"
    ):
        stage_layers(plan_of(locate(str(checkpoint("gemma4_text", *SHARING)))), config)


def test_a_joined_page_is_by_rank_and_then_by_layer():
    def part(*pages):
        written = []
        return SimpleNamespace(
            layout="",
            block_bytes=len(pages[0]),
            ranks=2,
            read=lambda blocks: list(pages),
            write=lambda blocks, contents: written.extend(contents),
            written=written,
        )

    pages = JoinedPages(parts := [part(b"abAB"), part(b"cC")])
    assert pages.read([0]) == [b"abcABC"]
    pages.write([0], [b"xyzXYZ"])
    assert [one.written for one in parts] == [[b"xyXY"], [b"zZ"]]
    with pytest.raises(ValueError, match="a page has 6 bytes"):
        pages.write([0], [b"short"])


@pytest.mark.parametrize(
    ("vocab_size", "stages", "counts"), [(320, 2, [4, 4]), (320, 3, [3, 3, 2]), (1500, 2, [5, 3])]
)
def test_stages_are_balanced_with_the_head_counted(checkpoint, vocab_size, stages, counts):
    plan = replace(plan_of(locate(str(checkpoint("llama")))), vocab_size=vocab_size)
    layers = stage_layers(
        replace(plan, layers=plan.layers * 4), EngineConfig(model="", pipeline_parallel_size=stages)
    )
    assert list(map(len, layers)) == counts


@pytest.mark.parametrize(
    ("size", "partition", "cause"),
    [
        (3, None, "2 layers make at most 2 stages"),
        (0, None, "must be at least 1"),
        (2, "2,1", "has 3 layers, but the model has 2"),
        (1, "1,1", "has 2 stages, but pipeline_parallel_size is 1"),
        (2, "2,0", "must be each stage's number of layers"),
        (2, [1, 1], "must be each stage's number of layers"),
    ],
)
def test_a_division_that_does_not_suit_the_layers_is_refused(tiny_model, size, partition, cause):
    settings = {"pipeline_parallel_size": size, "pipeline_layer_partition": partition}
    with pytest.raises(ModelError, match=cause):
        config_for(plan_of(locate(str(tiny_model))), EngineConfig(model="", **settings), ())
