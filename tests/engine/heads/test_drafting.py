"""A head in the engine. Each draft's logits must be those that it gives alone, from transformers' states."""

import time
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from harness.checkpoints import write_checkpoint
from harness.heads import write_head
from saltgate.engine import LLM, OutputConstraint, SamplingParams
from saltgate.engine.config import TierConfig
from saltgate.engine.grammar import matcher
from saltgate.engine.messages import Generate, RetainedRange, Retention
from saltgate.engine.speculation import draft_head, speculator
from saltgate.engine.speculation.drawing import DraftSampler
from saltgate.engine.speculation.lookup import SuffixDrafter
from tests.support.heads import EXACT, draft_logits, runner_of, with_head

PROMPT = list(b"The salt road runs east, past the flats and the wells, to the gate.")
LETTERS = b"abc"  # the head's vocabulary and the replies' too, so that a third of the drafts are right
SAMPLING = SamplingParams(max_tokens=16, temperature=2, seed=1, logit_bias=dict.fromkeys(LETTERS, 100))


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return write_head(tmp_path_factory.mktemp("head"), token_ids=list(LETTERS))


@cache
def oracle_of(model, head):
    """Gives the logits after some tokens and drafts, if the first tokens' states are `lost`."""
    target, runner = AutoModelForCausalLM.from_pretrained(model).float(), runner_of(with_head(model, head))
    target.model.norm = torch.nn.Identity()

    @cache
    @torch.inference_mode()
    def features(tokens):
        states = target.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[at][0] for at in runner.head.feature_layers], dim=1)

    def logits(tokens, drafts, lost):
        kept = (torch.arange(len(tokens)) >= lost)[:, None]
        return draft_logits(runner, tokens, features(tuple(tokens)) * kept, drafts)[-1]

    return logits


@pytest.fixture
def drafted(monkeypatch):
    """The tokens, the drafts before it and the logits, for each draft."""
    seen, draw = [], DraftSampler.draw

    def noting(sampler, logits, rows):
        seen.extend((list(one.tokens), one.draft_ids, logits[row].clone()) for one, row in rows.items())
        return draw(sampler, logits, rows)

    monkeypatch.setattr(DraftSampler, "draw", noting)
    monkeypatch.setattr(speculator, "MOST_DRAFTS", 2)
    return seen


@pytest.fixture
def check(drafted, tiny_model, head):
    def check(completions, lost=0, model=tiny_model, head=head):
        assert sum(one.accepted_tokens for one in completions)
        assert any(drafts for _, drafts, _ in drafted)
        for tokens, drafts, logits in drafted:
            torch.testing.assert_close(
                logits, oracle_of(model, head)(tokens, drafts, lost), atol=1e-4, rtol=0
            )
        drafted.clear()

    return check


def rows_read(llm, monkeypatch):
    """The rows of each of the head's steps from now on."""
    counts, read = [], runner_of(llm).read

    def counting(spans):
        counts.append(sum(one.stop - one.start for one in spans))
        return read(spans)

    monkeypatch.setattr(runner_of(llm), "read", counting)
    return counts


def test_a_hit_keeps_the_states_and_is_not_read_again(tiny_model, head, check, drafted, monkeypatch):
    llm = with_head(tiny_model, head)
    counts = rows_read(llm, monkeypatch)
    cold = llm.generate([PROMPT], SAMPLING)
    assert (counts[0], len(counts)) == (
        len(PROMPT),
        len(drafted),
    )  # accepted tokens take no step of their own
    check(cold)
    for prompt, reused in [(PROMPT, 64), ([*PROMPT[:32], 1, 2], 32)]:
        counts.clear()
        check(hit := llm.generate([prompt], SAMPLING))
        assert (hit[0].reused_tokens, counts[0]) == (reused, len(prompt) - reused + 1)


def test_a_prefix_that_the_head_never_read_has_its_states_too(tiny_model, head, check, monkeypatch):
    llm = with_head(tiny_model, head)
    counts = rows_read(llm, monkeypatch)
    llm.generate([PROMPT], replace(SAMPLING, max_tokens=1))
    assert not counts
    check(hit := llm.generate([PROMPT], SAMPLING))
    assert hit[0].reused_tokens == 64


def test_leases_hold_with_and_without_a_head_and_no_other_salts_states_show(
    tiny_model, head, check, tmp_path
):
    def lease(llm, prompt):
        retention = Retention("owner", 0, new=[RetainedRange(0, 48, int(time.time() + 3600) * 1000)])
        llm._core.add(Generate("", prompt, replace(SAMPLING, max_tokens=2), b"", retention=retention))
        while llm._core.request_count:
            llm._core.step()
        llm._core.tiers.transfers.flush()

    settings = {"tiers": TierConfig(disk_tokens=None, folder=str(tmp_path)), "kv_cache_tokens": 96}
    lease(LLM(tiny_model, speculative="off", **EXACT | settings), PROMPT)
    llm = with_head(tiny_model, head, **settings)
    check(llm.generate([PROMPT[::-1]], replace(SAMPLING, max_tokens=24), salt="other"))  # it fills each block
    check(hit := llm.generate([PROMPT], SAMPLING), lost=48)
    lease(llm, PROMPT[1:])
    again = LLM(tiny_model, speculative="off", **EXACT | settings).generate([PROMPT[1:]], SAMPLING)
    assert hit[0].reused_tokens == again[0].reused_tokens == 48


def test_in_chunks_with_choices_and_preempted(tiny_model, head, check, monkeypatch):
    monkeypatch.setattr(draft_head, "MOST_TO_READ", 20)
    llm = with_head(tiny_model, head, max_num_batched_tokens=24, kv_cache_tokens=112)
    check(llm.generate([PROMPT[:40], PROMPT[9:37]], replace(SAMPLING, n=2, max_tokens=22)))
    assert llm._core.scheduler.preemptions


def test_under_a_grammar(tiny_model, head, check, monkeypatch):
    monkeypatch.setattr(matcher, "MASK_WAIT_SECONDS", 60)  # a late mask would cost a step its drafts
    sampling = SamplingParams(seed=1, constraint=OutputConstraint("regex", "([abc]{4}-){3}"))
    check(with_head(tiny_model, head).generate([PROMPT], sampling))


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_with_running_state_or_windows(tmp_path, head, check, family):
    model = write_checkpoint(tmp_path, family=family)
    check(with_head(model, head).generate([PROMPT], SAMPLING), model=model)


def test_with_stages_of_two_ranks(tmp_path, check):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=4)
    head = write_head(tmp_path / "head", token_ids=list(LETTERS), eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    parallel = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "pipeline_layer_partition": "2,2"}
    llm = with_head(model, head, **parallel)
    check(llm.generate([PROMPT, PROMPT[5:20]], SAMPLING), model=model, head=head)


def test_offloading_and_replays_change_no_draft(tiny_model, head, drafted):
    runs = []
    for settings in ({}, {"cpu_offload_gb": 5e-5}):
        llm = with_head(tiny_model, head, quantization="int8", **settings)
        if not settings:
            llm._core._runner._graphs._most_rows = runner_of(llm)._graphs._most_rows = 0
        assert llm.generate([PROMPT], SAMPLING)[0].accepted_tokens
        runs.append(torch.stack([logits for *_, logits in drafted]))
        drafted.clear()
    assert llm._core.offloaded_bytes_read()
    assert llm._core._runner._graphs._by_size
    assert runs[0].equal(runs[1])


def test_lookup_drafts_where_it_promises_more_and_the_head_elsewhere(tiny_model, head, check, drafted):
    llm = with_head(tiny_model, head)
    llm._core._speculator.lookup = SuffixDrafter()
    sampling = replace(SAMPLING, max_tokens=30)
    check(first := llm.generate([PROMPT], sampling))
    [again] = llm.generate([PROMPT], sampling)
    assert not drafted
    assert again.accepted_tokens == again.drafted_tokens > first[0].accepted_tokens
    assert llm.generate([PROMPT], sampling, salt="other")[0].accepted_tokens == first[0].accepted_tokens


def test_a_busy_engine_runs_no_step_of_the_head(tiny_model, head, monkeypatch):
    llm = with_head(tiny_model, head)
    llm._core._speculator._free_rows = 8
    counts = rows_read(llm, monkeypatch)
    llm.generate([[at] * 4 for at in range(16)], SAMPLING)
    assert not counts


def test_a_broken_head_drafts_nothing(tiny_model, head):
    llm = with_head(tiny_model, head)
    runner_of(llm).head._embedding.fill_(torch.nan)
    [completion] = llm.generate([PROMPT], SAMPLING)
    assert (len(completion.choices[0].token_ids), completion.drafted_tokens) == (16, 0)
