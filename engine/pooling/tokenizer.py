"""From texts and pairs of texts to the inputs of an embedding or reranking model."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ContextLengthError, InvalidRequestError, ModelError
from saltgate.engine.models.config import Json
from saltgate.engine.pooling.modules import unsupported
from saltgate.engine.pooling.plan import read_pooling_plan
from saltgate.engine.text.tokenizer_files import load_tokenizer

_CUT_SLACK = 128  # tokens at the end of a text that may differ because it was cut in the middle of a word
_CHARACTERS_A_TOKEN = 6  # in most texts there are fewer, so one reading is enough
_MOST_CHARACTERS_A_TOKEN = 96
_CHARACTERS_AT_ONCE = 65_536  # `tokenizers` takes hundreds of bytes for each


class Pairs(NamedTuple):
    """The fields of `Encode` that have these names."""

    inputs: list[list[int]]
    second_starts: list[int]


class _Template(NamedTuple):
    """The special tokens around one text, or around and between two."""

    before: list[int]
    between: list[int]
    after: list[int]

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class InputTokenizer:
    """Tokenizes as sentence-transformers does. Safe to share among threads; it releases the interpreter lock.

    `limit` counts special tokens too. What is longer raises `ContextLengthError`, or is cut if the caller
    says `truncate`. Either way, a text is read only a little past the limit. Errors name `param`.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        plan, settings = read_pooling_plan(checkpoint), checkpoint.read_json("tokenizer_config.json")
        if settings.get("truncation_side", "right") != "right":
            raise unsupported(checkpoint, "tokenizer_config.json", "its truncation_side is not right")
        is_bert = checkpoint.read_json("config.json").get("model_type") == "bert"
        family = str(settings.get("tokenizer_class") or "BertTokenizer" * is_bert).removesuffix("Fast")
        self._inner = inner = load_tokenizer(checkpoint)
        _follow_transformers(inner, family, settings)
        if plan.lowercases:
            inner.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *filter(None, [inner.normalizer])]
            )
        self._prompt = plan.prompt
        self._vocab_size = plan.backbone.vocab_size
        if inner.get_vocab_size() > self._vocab_size:
            raise ModelError(f"tokenizer.json in {checkpoint.folder} has more tokens than the model")
        self._single, self._pair = _template(inner.encode("a")), _template(inner.encode("a", "a"))
        usual_inputs = ["token_type_ids"] if family == "BertTokenizer" else []
        self._has_token_types = "token_type_ids" in settings.get("model_input_names", usual_inputs)
        self.special_token_count = (self._pair if plan.kind == "reranking" else self._single).size

    @property
    def prompt_length(self) -> int:
        """The tokens at the start of every input that come from the model's default prompt."""
        if not self._prompt:
            return 0
        return len(self._single.before) + len(self._inner.encode(self._prompt, add_special_tokens=False))

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after a text."""
        return self._single.before, self._single.after

    def texts(
        self,
        texts: Sequence[str],
        limit: int,
        *,
        truncate: bool = False,
        most_in_all: float = math.inf,
        param: str = "input",
    ) -> list[list[int]]:
        before, _, after = self._single
        room, inputs, total = limit - self._single.size, [], 0
        for index, ids in enumerate(self._read(texts, self._prompt, room, truncate, param)):
            if len(ids) > room and not truncate:
                raise _too_long(f"{param}[{index}]", limit, param)
            inputs.append(before + ids[:room] + after)
            if (total := total + len(inputs[-1])) > most_in_all:
                raise too_many_tokens(most_in_all, param)
            if not inputs[-1]:
                raise InvalidRequestError(f"{param}[{index}] is empty.", param=param)
        return inputs

    def pairs(
        self,
        query: str,
        documents: Sequence[str],
        limit: int,
        *,
        truncate: bool = False,
        most_of_a_document: int | None = None,
        most_in_all: float = math.inf,
        param: str = "documents",
    ) -> Pairs:
        """The query with each document. Truncation takes from the longer of the two."""
        before, between, after = self._pair
        room, pairs, total = limit - self._pair.size, Pairs([], []), 0
        [first] = self._read([query], self._prompt, room, truncate, "query")
        if len(first) > room and not truncate:
            raise _too_long("query", limit, "query")
        for index, document in enumerate(self._read(documents, "", room, truncate, param)):
            second = document[:most_of_a_document]
            if len(first) + len(second) > room and not truncate:
                raise _too_long(f"the query with {param}[{index}]", limit, param)
            kept = _kept_of_first(len(first), len(second), room)
            opening = before + first[:kept] + between
            pairs.inputs.append(opening + second[: room - kept] + after)
            if (total := total + len(pairs.inputs[-1])) > most_in_all:
                raise too_many_tokens(most_in_all, param)
            if self._has_token_types:
                pairs.second_starts.append(len(opening))
        return pairs

    def token_ids(
        self, inputs: Sequence[list[int]], limit: int, *, truncate: bool = False, param: str = "input"
    ) -> list[list[int]]:
        """A caller's own tokens, to which nothing is added. Truncation keeps the special ones at the end."""
        checked, after = [], self._single.after
        for index, ids in enumerate(inputs):
            if not ids:
                raise InvalidRequestError(f"{param}[{index}] is empty.", param=param)
            if len(ids) > limit and not truncate:
                raise _too_long(f"{param}[{index}]", limit, param)
            end = after if ids[len(ids) - len(after) :] == after else []
            checked.append(kept := ids[: limit - len(end)] + end if len(ids) > limit else ids)
            if min(kept) < 0 or max(kept) >= self._vocab_size:
                message = (
                    f"{param}[{index}] has a token id outside the vocabulary (0 to {self._vocab_size - 1})."
                )
                raise InvalidRequestError(message, param=param)
        return checked

    def _read(
        self, texts: Sequence[str], prompt: str, room: int, truncate: bool, param: str
    ) -> Iterator[list[int]]:
        """Yields each text's tokens: all of them, or else more than `room`, of which so many are right.

        A text with very few tokens for its length, such as one that holds a file in base64, is not read to
        its end either. It is cut where the reading stops, or refused.
        """
        enough = room + _CUT_SLACK
        usual, most = _CHARACTERS_A_TOKEN * enough, _MOST_CHARACTERS_A_TOKEN * enough
        starts = chain.from_iterable(
            self._ids([prompt + one[:usual] for one in group]) for group in _groups(texts, usual)
        )
        for index, (text, start) in enumerate(zip(texts, starts, strict=True)):
            ids, length = start, usual
            while len(ids) < enough and length < min(len(text), most):
                length *= 2
                [ids] = self._ids([prompt + text[:length]])
            if len(ids) < enough and length < len(text) and not truncate:
                what = param if param == "query" else f"{param}[{index}]"
                message = f"This model reads at most {length:,} characters of a text, and {what} is longer."
                raise ContextLengthError(message, param=param)
            yield ids

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self._inner.encode_batch_fast(texts, add_special_tokens=False)]


def _groups(texts: Sequence[str], length: int) -> Iterator[Sequence[str]]:
    """Splits `texts`, of which `length` characters each are read, so that a refusal comes early."""
    start = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += min(len(text), length)
        if characters >= _CHARACTERS_AT_ONCE or stop == len(texts):
            yield texts[start:stop]
            start, characters = stop, 0


def _kept_of_first(first: int, second: int, room: int) -> int:
    """The shorter of two texts keeps up to half of the `room`, and the longer one has the rest."""
    if first <= second:
        return min(first, room // 2)
    return min(first, room - min(second, room // 2))


def _template(probe: tokenizers.Encoding) -> _Template:
    parts: list[list[int]] = [[], [], []]
    place, last = 0, max(one or 0 for one in probe.sequence_ids)
    for token_id, text in zip(probe.ids, probe.sequence_ids, strict=True):
        if text is None:
            parts[place].append(token_id)
        else:
            place = 2 if text == last else 1
    return _Template(*parts)


def _follow_transformers(inner: tokenizers.Tokenizer, family: str, settings: Json) -> None:
    """For these classes, transformers takes only the vocabulary from tokenizer.json, which may disagree."""
    if family == "BertTokenizer":
        inner.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
            strip_accents=settings.get("strip_accents"),
            lowercase=bool(settings.get("do_lower_case", True)),
        )
    elif family == "XLMRobertaTokenizer":
        scheme = "always" if settings.get("add_prefix_space", True) else "never"
        words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        inner.pre_tokenizer = pre_tokenizers.Sequence(words)


def too_many_tokens(most: float, param: str) -> InvalidRequestError:
    message = f"A request may have {most:,} tokens in all; split '{param}' over several."
    return InvalidRequestError(message, param=param)


def _too_long(what: str, limit: int, param: str) -> ContextLengthError:
    message = f"This model's maximum context length is {limit} tokens, and {what} is longer."
    return ContextLengthError(message, param=param)
