"""What `transformers` makes of a published model in float32, which is what Saltgate's results are held to."""

import bisect
import inspect
import re
from datetime import date
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from saltgate.engine import SamplingParams
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from tests.support.engines import all_logits

PROSE = (Path(__file__).parents[1] / "engine/prose.txt").read_text(encoding="utf-8")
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
TODAY = date(2026, 12, 31)  # which some templates put into the prompt
REPLY_LENGTH = 24
GREEDY = SamplingParams(max_tokens=REPLY_LENGTH, temperature=0)

_NOW = re.compile(r"strftime_now\((.*?)\)")


class Oracle:
    def __init__(self, name):
        folder = Checkpoint.locate(name).folder
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def greedy_replies(self, which=slice(None)):
        """Twenty prompts or a slice of them, and the reply to each."""
        tokenizer, replies = self._tokenizer, {}
        prompts = [*map(self._chat_prompt, QUESTIONS), *map(tokenizer.encode, TEXTS)]
        assert len(prompts) == 20
        prompts = prompts[which]
        for is_long in (False, True):  # in two batches, since one prompt at a time takes minutes
            indices = [index for index, prompt in enumerate(prompts) if (len(prompt) > 100) == is_long]
            batch = tokenizer.pad({"input_ids": [prompts[index] for index in indices]}, return_tensors="pt")
            output = self._model.generate(**batch, max_new_tokens=REPLY_LENGTH, do_sample=False)
            for index, reply in zip(indices, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
                end = tokenizer.eos_token_id
                replies[index] = reply[: reply.index(end) + 1] if end in reply else reply
        return prompts, [replies[index] for index in range(len(prompts))]

    def scored_texts(self, most_tokens=None):
        """The chat is never cut, or the template's preamble would be most of it."""
        encode = self._tokenizer.encode
        chat = [*self._chat_prompt("Tell me about salt."), *encode(PROSE[1500:])]
        prose, code = (encode(text)[:most_tokens] for text in (PROSE, inspect.getsource(bisect)))
        texts = {"prose": prose, "code": code, "chat": chat}
        return {kind: [self.scored(tokens)] for kind, tokens in texts.items()}

    @torch.no_grad()
    def scored(self, tokens, last=0):
        """The tokens, and the logprobs after each of them, or of the `last` so many."""
        return tokens, self._model(torch.tensor([tokens]), logits_to_keep=last).logits[0].log_softmax(-1)

    def _chat_prompt(self, question):
        messages = [{"role": "user", "content": question}]
        template = _NOW.sub(lambda call: TODAY.strftime(call[1]), self._tokenizer.chat_template)
        return self._tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, return_dict=False
        )


def tokens_of(completions):
    return [completion.choices[0].token_ids for completion in completions]


def mean_kl(llm, scored):
    kls = [
        (exact.exp() * (exact - all_logits(llm, tokens)[-len(exact) :].log_softmax(-1))).sum(-1)
        for tokens, exact in scored
    ]
    return torch.cat(kls).mean().item()
