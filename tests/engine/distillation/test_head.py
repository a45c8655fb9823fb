import json
from random import Random

import pytest
import torch
from safetensors.torch import save_file

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.distillation.acceptance import acceptance_of
from saltgate.engine.distillation.batches import Batch, shuffled_groups
from saltgate.engine.distillation.export import head_config, head_tensors
from saltgate.engine.distillation.head import Head
from saltgate.engine.distillation.replies import Reply
from saltgate.engine.distillation.trainer import Trainer
from saltgate.engine.distillation.vocabulary import Vocabulary
from saltgate.engine.models.families import read_plan
from tests.support.heads import draft_logits, runner_of, with_head

CPU = torch.device("cpu")
TOKENS = torch.arange(40, 72, 2)


@pytest.fixture
def vocabulary():
    torch.manual_seed(0)
    return Vocabulary(torch.randn(320, 64).bfloat16(), TOKENS, torch.randn(16, 64), torch.ones(16))


def counting(vocabulary, first, rows=24):
    """It counts through the draft tokens. Its features are noise, so a head must read the tokens."""
    places = (first + torch.arange(rows)) % len(TOKENS)
    return Reply(torch.randn(rows, 192), vocabulary.output_rows[places] / 4, TOKENS[places], prompt_rows=2)


def test_a_head_learns_to_draft_several_tokens(vocabulary):
    replies = [counting(vocabulary, first) for first in range(64)]
    held_out = [counting(vocabulary, first, rows=2 + 5 * 4 + 1) for first in (3, 8)]
    trainer = Trainer(Head(vocabulary, replies), vocabulary, logit_cap=None)
    assert acceptance_of(trainer.head, vocabulary, held_out).tokens_a_step < 1.5

    for step, group in zip(range(40), shuffled_groups(replies, 100, Random(0)), strict=False):
        trainer.step(group, step / 40)

    assert acceptance_of(trainer.head, vocabulary, held_out).by_draft == [1, 1, 1, 1]


@torch.no_grad()
def test_the_engine_drafts_with_the_logits_of_each_step_of_the_training(vocabulary, tiny_model, tmp_path):
    other, reply = counting(vocabulary, 0, rows=9), counting(vocabulary, 5)
    head = Head(vocabulary, [other, reply])
    for weights in head.parameters():
        weights += torch.randn_like(weights) / 10
    for saved in (*head.parameters(), head.output_rows):
        saved.copy_(saved.bfloat16())
    head.log_gains.copy_(head.norm_weight.bfloat16().float().log())
    head.feature_scales.copy_(1 / (1 / head.feature_scales).bfloat16().float())
    config = head_config(
        head, vocabulary, read_plan(Checkpoint(tiny_model)), str(tiny_model), ["LlamaForCausalLM"]
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(
        {name: one.contiguous() for name, one in head_tensors(head, vocabulary).items()},
        tmp_path / "model.safetensors",
    )
    batch = Batch.of([other, reply], [1, 0.8, 0.6], CPU)
    origin = batch.origins[-1][-2]
    trained = torch.cat([one[rows == origin] for rows, one in zip(batch.origins, head(batch), strict=True)])
    tokens, known = [0, *reply.next_tokens.tolist()], int(batch.positions[origin]) + 2

    runner = runner_of(with_head(tiny_model, tmp_path))
    served = draft_logits(runner, tokens[:known], reply.features[: known - 1], tokens[known : known + 2])

    assert runner.head.token_ids.equal(TOKENS)
    torch.testing.assert_close(served, trained @ head.output_rows.T, atol=1e-4, rtol=0)
