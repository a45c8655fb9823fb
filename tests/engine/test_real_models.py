"""SmolLM2 against `transformers`, which is the oracle."""

import bisect
import inspect
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.checkpoints import SMOL_135M, SMOL_360M
from saltgate.engine import LLM, SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from tests.support.engines import all_logits

pytestmark = pytest.mark.real_model

PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
QUESTIONS = [
    "What is the capital of Australia?",
    "Write a Python function that reverses a string.",
    "Translate to French: the weather is fine today.",
    "What is 17 * 23? Show your steps.",
    "Write a haiku about the sea.",
    "List three uses of copper, as JSON.",
    "¿Por qué el cielo es azul?",
    "海水为什么是咸的",
    "Reply with one word: yes or no. Is ice cold?",
    "🧂🌊 What do these mean?",
    f"Summarize this:\n{PROSE[:1500]}",
    f"Who is speaking here?\n{PROSE[1000:1600]}",
]
TEXTS = [
    "The",
    "Once upon a time, in a village by the river,",
    "def fibonacci(n):\n    ",
    "SELECT name, count(*) FROM orders",
    "1, 1, 2, 3, 5, 8, 13,",
    "Dear Sir or Madam,\n\n",
    "la la la la la la la la la la la la la la la la",
    PROSE[2000:2700],
]
THREADS = torch.get_num_threads()
REPLY_LENGTH = 24
GREEDY = SamplingParams(max_tokens=REPLY_LENGTH, temperature=0)


def oracle(model):
    folder = Checkpoint.locate(model).folder
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(
        folder
    )


def chat_prompt(tokenizer, question):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.fixture(scope="module")
def greedy_replies():
    """Twenty prompts, and what `transformers` says to each."""
    model, tokenizer = oracle(SMOL_135M)
    prompts = [chat_prompt(tokenizer, question) for question in QUESTIONS] + list(
        map(tokenizer.encode, TEXTS)
    )
    assert len(prompts) == 20
    replies = {}
    tokenizer.padding_side = "left"
    for is_long in (False, True):  # in two batches, since one prompt at a time takes minutes
        indices = [index for index, prompt in enumerate(prompts) if (len(prompt) > 100) == is_long]
        batch = tokenizer.pad({"input_ids": [prompts[index] for index in indices]}, return_tensors="pt")
        output = model.generate(**batch, max_new_tokens=REPLY_LENGTH, do_sample=False)
        for index, reply in zip(indices, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
            end = tokenizer.eos_token_id
            replies[index] = reply[: reply.index(end) + 1] if end in reply else reply
    return prompts, [replies[index] for index in range(len(prompts))]


def load(**settings):
    return LLM(SMOL_135M, dtype="float32", quantization="none", threads=THREADS, **settings)


def tokens_of(completions):
    return [completion.choices[0].token_ids for completion in completions]


def test_greedy_tokens_alone(greedy_replies):
    prompts, replies = greedy_replies
    llm = load(max_num_batched_tokens=4096)
    alone = [llm.generate([prompt], GREEDY, salt=str(prompt))[0] for prompt in prompts]
    assert tokens_of(alone) == replies
    assert [completion.reused_tokens for completion in alone] == [0] * 20


def test_greedy_tokens_in_one_batch_and_then_from_the_cache(greedy_replies):
    prompts, replies = greedy_replies
    llm = load(max_num_batched_tokens=4096)
    assert tokens_of(llm.generate(prompts, GREEDY)) == replies
    cached = llm.generate(prompts, GREEDY)
    assert tokens_of(cached) == replies
    assert [completion.reused_tokens for completion in cached] == [
        (len(one) - 1) // 16 * 16 for one in prompts
    ]


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_greedy_tokens_in_chunks(greedy_replies, kernels):
    prompts, replies = greedy_replies
    assert tokens_of(load(kernels=kernels, max_num_batched_tokens=23).generate(prompts, GREEDY)) == replies


def test_greedy_tokens_under_preemption(greedy_replies):
    prompts, replies = greedy_replies
    llm = load(kv_cache_tokens=max(map(len, prompts)) + REPLY_LENGTH + 16)
    assert tokens_of(llm.generate(prompts, GREEDY)) == replies
    assert llm._core.scheduler.preemptions >= 3


def test_int8_stays_within_a_mean_kl_of_one_hundredth():
    model, tokenizer = oracle(SMOL_360M)
    llm = LLM(SMOL_360M, quantization="int8", threads=THREADS)
    code = inspect.getsource(bisect)
    chat = [*chat_prompt(tokenizer, "Tell me about salt."), *tokenizer.encode(PROSE[1500:])]
    for name, tokens in {
        "prose": tokenizer.encode(PROSE),
        "code": tokenizer.encode(code),
        "chat": chat,
    }.items():
        with torch.no_grad():
            exact = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        mean_kl = (exact.exp() * (exact - all_logits(llm, tokens).log_softmax(-1))).sum(-1).mean().item()
        print(f"{name}: mean KL {mean_kl:.4f} over {len(tokens)} tokens")
        assert mean_kl <= 0.01
