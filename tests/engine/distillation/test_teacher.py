import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.checkpoints import VOCAB_SIZE, write_checkpoint
from saltgate.engine.config import EngineConfig
from saltgate.engine.distillation.teacher import Request, Teacher, shared_beginning
from saltgate.engine.loading.source import ModelSource

SYSTEM = list(range(40, 60))
PROMPTS = [[*SYSTEM, 7, 8, 9], [*SYSTEM, *range(100, 160)], [*SYSTEM, 1]]


def teacher_of(folder):
    config = EngineConfig(model=str(folder), device="cpu", dtype="float32", quantization="none")
    return Teacher(ModelSource(config), (0, 1, 2), slots=2, context=96)


def assert_close(kept, exact):
    torch.testing.assert_close(kept.float(), exact, rtol=0.01, atol=0.01)  # they are kept in bfloat16


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
@torch.no_grad()
def test_replies_have_the_models_states_though_they_share_a_prefix_and_slots(tmp_path, family):
    folder = write_checkpoint(tmp_path, family=family, generation={"eos_token_id": []})
    oracle, teacher = AutoModelForCausalLM.from_pretrained(folder), teacher_of(folder)
    requests = [Request(prompt, 0, length) for prompt, length in zip(PROMPTS, (3, 5, 9), strict=True)]

    replies = list(teacher.replies(requests, shared_beginning(PROMPTS), lambda _: True))

    assert [(one.length, one.prompt_rows) for one in replies] == [(3, 22), (5, 48), (9, 20)]
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        written, rows = reply.next_tokens[reply.prompt_rows :].tolist(), len(reply.next_tokens)
        exact = oracle(torch.tensor([prompt + written[:-1]]), output_hidden_states=True)
        assert exact.logits[0, len(prompt) - 1 :, :VOCAB_SIZE].argmax(1).tolist() == written
        assert_close(reply.states, exact.hidden_states[-1][0, -rows:])
        assert_close(reply.features[:, :128], torch.cat(exact.hidden_states[:2], dim=2)[0, -rows:])
    tokens = torch.tensor([3, 200])
    assert_close(teacher.output_rows(tokens), oracle.lm_head.weight[tokens])


def test_replies_end_where_they_are_when_the_time_is_over(tiny_model):
    answers = iter([True, True, False])
    requests = [Request(prompt, 0, 10) for prompt in PROMPTS]

    replies = teacher_of(tiny_model).replies(requests, [], lambda _: next(answers))

    assert [one.length for one in replies] == [3, 3]
