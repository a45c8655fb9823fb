"""Makes a model's int4 weights, fitted to text that the model writes itself. So it needs no data set."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from saltgate.engine.errors import InvalidRequestError
from saltgate.engine.formats.gptq import to_calibrated_int4
from saltgate.engine.formats.int4 import Int4Groups, to_int4
from saltgate.engine.kernels.layout import DrawParams
from saltgate.engine.kernels.reference.kernels import Product
from saltgate.engine.runtime.runner import ModelRunner
from saltgate.engine.runtime.spans import TokenSpan
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.engine.weights.outputs import Outputs, stored_name
from saltgate.engine.weights.weights import Weights

SAMPLE_LENGTH = 256
_QUESTIONS = (
    "Explain how a tide mill works.",
    "Write a short story about a night shift.",
    "Write a Python class for a priority queue, with tests.",
    "A train covers 210 km in 2.5 hours. How long does it need for 336 km? Show each step.",
    "Draft a letter that asks a landlord to mend the heating.",
    "What led to the fall of the Western Roman Empire?",
    "Give me three books as a JSON list, with title, author and year.",
    "Compare SQL and document databases in a table.",
    "I cannot sleep before exams. What can I do?",
    "Plan two days in Lisbon on a small budget.",
    "How do vaccines train the immune system?",
    "Write a poem about the first frost.",
    "Why does this fail? `for i in range(len(a)): a.pop(i)`",
    "Explique-moi comment on fait du pain.",
    "Was spricht für und gegen ein Tempolimit?",
    "请介绍一下长江。",
)
_OPENINGS = (
    "The history of",
    "She had not been back to the village since",
    "Abstract. We study",
    "import os\nimport sys\n\n",
    "#include <stdio.h>\n\n",
    "export function",
    "The central bank said on Tuesday",
    "Theorem 2. Let",
    "Ingredients\n\n",
    "This Agreement is made between",
    "# Installation\n\n",
    '"Are you sure?" he asked.',
    "In biology,",
    "Last weekend I finally",
    "La ciudad de",
    "Chapter 4\n\n",
)
SAMPLE_COUNT = len(_QUESTIONS) + len(_OPENINGS)

_log = logging.getLogger(__name__)


class RoundedWeights(Weights):
    """Int4 weights by plain rounding: good enough to write the samples, and no larger than the result."""

    def _int4(self, outputs: Outputs, inputs: int) -> Product:
        return self._kernels.int4_product(to_int4(self._dense(outputs, inputs)))


class _StoringWeights(Weights):
    def _made(self, outputs: Outputs, inputs: int, quantize: Callable[[Tensor], Int4Groups]) -> Int4Groups:
        if (matrix := self._stored("int4", Int4Groups, outputs)) is None:
            matrix = quantize(self._dense(outputs, inputs))
            assert self._store
            tensors = {name: one for name, one in matrix._asdict().items() if one is not None}
            self._store.put("int4", stored_name(outputs), tensors)
        return matrix


class CalibratingWeights(_StoringWeights):
    """Weights for one step over all the samples, in which each product is fitted to its inputs and stored.

    So each is fitted to the errors of those before it too, and only one is in memory at a time.
    """

    computes_with_torch = True

    def _int4(self, outputs: Outputs, inputs: int) -> Product:
        def fit_and_multiply(x: Tensor) -> Tensor:
            matrix = self._made(outputs, inputs, lambda dense: to_calibrated_int4(dense, x))
            return self._kernels.int4_product(matrix)(x)

        return fit_and_multiply


class FinishingWeights(_StoringWeights):
    """The calibrated weights. An expert that no sample chose had nothing to be fitted to, and is rounded."""

    def _int4(self, outputs: Outputs, inputs: int) -> Product:
        return self._kernels.int4_product(self._made(outputs, inputs, to_int4))


@torch.inference_mode()
def calibrate(new_runner: Callable[[type[Weights]], ModelRunner], tokenizer: Tokenizer) -> None:
    """Fits and stores the int4 weights. A runner must hold SAMPLE_COUNT sequences of its model's length."""
    _log.warning("Calibrating int4 weights. It can take minutes, and is done only once.")
    samples = _write_samples(new_runner(RoundedWeights), tokenizer)
    runner = new_runner(CalibratingWeights)
    runner.states([runner.span_at(slot, one.tokens, 0, one.stop) for slot, one in enumerate(samples)])


def _write_samples(runner: ModelRunner, tokenizer: Tokenizer) -> list[TokenSpan]:
    length = runner.model.max_length
    texts = [_asked(question, tokenizer) for question in _QUESTIONS]
    texts = [text[: length // 2] for text in texts + [tokenizer.encode(one, 10**4) for one in _OPENINGS]]
    spans = [runner.span_at(slot, text, 0, len(text)) for slot, text in enumerate(texts)]
    generator = torch.Generator().manual_seed(0)
    while unfinished := [slot for slot, span in enumerate(spans) if span.stop < length]:
        noises = torch.rand(len(unfinished), generator=generator).tolist()
        draws = [DrawParams(1, 0, 0.95, 0, one) for one in noises]
        tokens = runner.continuations([spans[slot] for slot in unfinished], draws)
        for slot, token in zip(unfinished, tokens, strict=True):
            last = spans[slot]
            spans[slot] = runner.span_at(slot, [*last.tokens, token], last.stop, last.stop + 1)
    return spans


def _asked(question: str, tokenizer: Tokenizer) -> list[int]:
    try:
        return tokenizer.encode_chat([{"role": "user", "content": question}], 10**4)
    except InvalidRequestError:  # it is no chat model
        return tokenizer.encode(question, 10**4)
