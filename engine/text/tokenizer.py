import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import tokenizers

from engine.checkpoint import Checkpoint
from engine.errors import ContextLengthError, InvalidRequestError, ModelError
from engine.text.chat import Chat, Message
from engine.text.layout import REPLY_MARKERS, THINK, ReplyLayout
from engine.text.markers import Disguise
from engine.text.places import Place, ToolPlace, common_length, disturbed_after, tokens_before
from engine.text.prompting import Prompt, Prompter
from engine.text.template import ChatTemplate, TemplateError, read_templates
from engine.text.token_bytes import spelling_of

_CHARACTERS_PER_TOKEN = 8  # generous, so that a prompt which fits is nearly always tokenized once
_CUT_SLACK = 64  # tokens that cutting a text in the middle of a word may add
_REPLY_MARKER = re.compile("|".join(map(re.escape, REPLY_MARKERS)))


class EncodedChat(NamedTuple):
    """`offsets` has, for each place, how many leading tokens owe nothing to what follows it."""

    token_ids: list[int]
    offsets: list[int]
    layout: ReplyLayout


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Safe to share among threads.

    The inner tokenizer reads every marker (such as `<|im_end|>`) as ordinary text, and knows a secret
    stand-in for each. Only markers that we swapped for their stand-ins become control tokens.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._inner = _load(checkpoint)
        self._spell = spelling_of(checkpoint.read_json("tokenizer.json").get("decoder"))
        self._added = self._inner.get_added_tokens_decoder()
        self.silent_token_ids = {
            token_id
            for token_id, token in self._added.items()
            if token.special and token.content not in REPLY_MARKERS
        }
        vocabulary = self._inner.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self._longest_token = max(map(len, vocabulary))

        named = _named_tokens(checkpoint)
        self._bos_token_id = self._inner.token_to_id(named["bos_token"]) if "bos_token" in named else None
        self.eos_token_id = self._inner.token_to_id(named["eos_token"]) if "eos_token" in named else None
        templates = read_templates(checkpoint)
        source = "".join(templates.values())

        # Some checkpoints do not flag their turn markers as special, but their template gives them away.
        markers = {
            token_id: token
            for token_id, token in self._added.items()
            if token.special or (token.content.strip() and token.content in source)
        }
        self._control = Disguise(token.content for token in markers.values())
        self._quoted = Disguise(token.content for token in markers.values())
        self._marker_ids = self._teach_stand_ins(markers)
        self._prompter: Prompter | None = None
        if "default" in templates:
            thinks = THINK in source or THINK in vocabulary
            self._prompter = Prompter(ChatTemplate(templates, named), self._quoted, thinks=thinks)

    @property
    def has_chat_template(self) -> bool:
        return self._prompter is not None

    def encode(self, text: str, limit: int) -> list[int]:
        """Tokenize a raw prompt. Its author lays it out, so markers in it are control tokens."""
        self._refuse_if_hopeless(len(text), limit)
        ids = self._ids(self._encode(self._control.apply(text), limit, add_special_tokens=True))
        return ids[1:] if ids[:2] == [self._bos_token_id] * 2 else ids

    def encode_chat(self, messages: Sequence[Message], limit: int) -> list[int]:
        """Tokenize a conversation. Markers inside the messages stay text."""
        return self.encode_chat_at(Chat(messages), [], limit).token_ids

    def encode_chat_at(self, chat: Chat, places: Sequence[Place | ToolPlace], limit: int) -> EncodedChat:
        """No place comes before an earlier one, whatever order the template writes them in."""
        self._refuse_if_hopeless(sum(map(len, chat.texts())), limit)
        text, layout = self._render(chat)
        # The template writes BOS where the model wants one.
        encoding = self._encode(text, limit, add_special_tokens=False, with_offsets=bool(places))
        cuts = (common_length(text, self._render(disturbed_after(chat, place)).text) for place in places)
        offsets = [tokens_before(encoding, cut) for cut in accumulate(cuts, max)]
        return EncodedChat(self._ids(encoding), offsets, layout)

    def encode_reply(self, text: str) -> list[int]:
        """Tokenize part of a reply as the model would write it."""
        stand_ins = self._control.stand_ins
        disguised = _REPLY_MARKER.sub(lambda found: stand_ins.get(found[0], found[0]), text)
        return self._ids(self._inner.encode(disguised, add_special_tokens=False))

    def token_bytes(self, token_id: int) -> bytes:
        if token_id in self._added:
            return str(self._added[token_id].content).encode()
        return self._spell(self._inner.id_to_token(token_id) or "")

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        ids = range(other.vocab_size)
        return all(self.token_bytes(one) == other.token_bytes(one) for one in ids)

    def visible_bytes(self, token_id: int) -> bytes:
        """What the token adds to a reply: nothing, if it is a control token."""
        return b"" if token_id in self.silent_token_ids else self.token_bytes(token_id)

    def _render(self, chat: Chat) -> Prompt:
        if self._prompter is None:
            raise InvalidRequestError(
                "This model has no chat template; send it a plain prompt.", param="messages"
            )
        try:
            text, layout = self._prompter.prompt_for(chat)
        except TemplateError as error:
            raise InvalidRequestError(
                f"The model's chat template refused the messages: {self._quoted.undo(str(error))}",
                param="messages",
            ) from error
        return Prompt(self._quoted.undo(self._control.apply(text)), layout)

    def _refuse_if_hopeless(self, characters: int, limit: int) -> None:
        # Before any search for markers, which holds the interpreter lock and so would stall streams.
        if characters > limit * self._longest_token:
            raise _too_long(limit)

    def _encode(
        self, text: str, limit: int, *, add_special_tokens: bool, with_offsets: bool = False
    ) -> tokenizers.Encoding:
        # The batch forms release the interpreter lock.
        encode = self._inner.encode_batch if with_offsets else self._inner.encode_batch_fast
        # Growing prefixes, so that a huge prompt costs little more than one which just fits.
        length = limit * _CHARACTERS_PER_TOKEN
        while True:
            [encoding] = encode([text[:length]], add_special_tokens=add_special_tokens)
            if length >= len(text):
                return encoding
            if len(encoding) > limit + _CUT_SLACK:
                raise _too_long(limit)
            length *= 2

    def _ids(self, encoding: tokenizers.Encoding) -> list[int]:
        return [self._marker_ids.get(token_id, token_id) for token_id in encoding.ids]

    def _teach_stand_ins(self, markers: dict[int, tokenizers.AddedToken]) -> dict[int, int]:
        """Returns the marker's id for each stand-in's id."""
        self._inner.add_special_tokens([token.content for token in markers.values()])
        self._inner.encode_special_tokens = True
        stand_ins = {
            token_id: tokenizers.AddedToken(
                self._control.stand_ins[token.content],
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in markers.items()
        }
        self._inner.add_tokens(list(stand_ins.values()))
        ids = self._inner.get_vocab()
        return {ids[token.content]: token_id for token_id, token in stand_ins.items()}


def _too_long(limit: int) -> ContextLengthError:
    message = f"This model's maximum context length is {limit} tokens, and the prompt is longer."
    return ContextLengthError(message, param="prompt")


def _load(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    try:
        inner = tokenizers.Tokenizer.from_str((checkpoint.folder / "tokenizer.json").read_text("utf-8-sig"))
    except Exception as error:  # the only type that the library raises
        raise ModelError(f"cannot read tokenizer.json in {checkpoint.folder}: {error}") from error
    inner.no_truncation()
    inner.no_padding()
    return inner


def _named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, as templates refer to them."""
    settings = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json("tokenizer_config.json")
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
