"""From prompts and chats to token ids, and from token ids to bytes."""

import re
from array import array
from collections.abc import Sequence
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple

import msgspec
import tokenizers

from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.errors import ContextLengthError, InvalidRequestError
from saltgate.engine.ignored import Ignored
from saltgate.engine.text.chat import Chat, Message
from saltgate.engine.text.chat_images import NO_IMAGES, ImageMarkers, LaidOutImage, PromptImages
from saltgate.engine.text.formats import TAGGED, THINK, ReplyLayout, reasoning_format_of
from saltgate.engine.text.markers import MarkerEscaper
from saltgate.engine.text.pending import Pending
from saltgate.engine.text.positions import MessagePosition, ToolPosition, common_length, perturbed_after
from saltgate.engine.text.prompting import PromptRenderer, RenderedPrompt
from saltgate.engine.text.segments import NO_MEMORY, Memory, SegmentedText, Separators
from saltgate.engine.text.template import ChatTemplate, TemplateError, local_time, read_templates
from saltgate.engine.text.token_bytes import decoder_of
from saltgate.engine.text.tokenizer_files import (
    embedded_tokens,
    load_tokenizer,
    named_tokens,
    special_tokens_around_text,
)
from saltgate.engine.text.windows import TooManyTokensError, WindowedEncoder
from saltgate.engine.vision.families import usable_vision_plan


class EncodedChat(NamedTuple):
    """A chat's tokens. `offsets` has, for each position, how many of them owe nothing to what follows it."""

    token_ids: "array[int]"
    offsets: list[int]
    layout: ReplyLayout
    ignored: Sequence[Ignored]
    images: PromptImages


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Safe to share among threads.

    The inner tokenizer reads every marker (such as `<|im_end|>`) as ordinary text, and knows a secret
    placeholder for each. Only markers that we swapped for their placeholders become control tokens.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._inner = load_tokenizer(checkpoint)
        decoder = self._inner.decoder  # whose settings the library gives out only as JSON
        self._decoder = decoder_of(decoder and msgspec.json.decode(decoder.__getstate__()))
        added = self._inner.get_added_tokens_decoder()
        vocabulary = self._inner.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self._longest_token = max(map(len, vocabulary))

        named = named_tokens(checkpoint)
        self._bos_token_id = self._inner.token_to_id(named["bos_token"]) if "bos_token" in named else None
        self.eos_token_id = self._inner.token_to_id(named["eos_token"]) if "eos_token" in named else None
        templates = read_templates(checkpoint)
        source = "".join(templates.values())

        # Some checkpoints do not flag their turn markers as special, but their template gives them away.
        markers = {
            token_id: token
            for token_id, token in added.items()
            if token.special or (token.content.strip() and token.content in source)
        }
        self._before, self._after = special_tokens_around_text(self._inner)
        self._control = MarkerEscaper(token.content for token in markers.values())
        self._quoted = MarkerEscaper(token.content for token in markers.values())
        self._marker_ids = self._add_placeholders(markers)
        self._separators = Separators.among(self._inner.get_added_tokens_decoder(), self._control.stem)
        self._renderer: PromptRenderer | None = None
        reasoning = reasoning_format_of(source, vocabulary) if "default" in templates else None
        self.thinks, self.reasoning = reasoning is not None, reasoning or THINK
        vision = usable_vision_plan(checkpoint)
        self._processor = vision.processor if vision else None
        image_ids = [at for at, one in markers.items() if vision and one.content == vision.processor.token]
        self._image_token_id = image_ids[0] if image_ids else None
        # Its embedding is never used, and some models have none for it.
        self._image_placeholder = next((one for one in image_ids if one < embedded_tokens(checkpoint)), 0)
        if "default" in templates:
            template, marker = ChatTemplate(templates, named), vision.processor.marker if vision else ""
            self._renderer = PromptRenderer(template, self._quoted, reasoning, marker)
        self.calls = self._renderer.calls if self._renderer else TAGGED
        # A reply shows its formats' markers, control tokens or not, so grammars and readers need only text.
        pieces = "\0".join([*self.calls.pieces, *TAGGED.pieces, *self.reasoning.pieces])
        shown = {token.content for token in markers.values() if token.content in pieces}
        self._reply_marker = re.compile(
            "|".join(map(re.escape, sorted(shown, key=len, reverse=True))) or "(?!)"
        )
        self.silent_token_ids = {at for at, one in added.items() if one.special and one.content not in shown}

    @property
    def has_chat_template(self) -> bool:
        return self._renderer is not None

    @property
    def takes_images(self) -> bool:
        return self.has_chat_template and self._image_token_id is not None

    def encode(self, text: str, limit: int) -> list[int]:
        return self.begin(text, limit).finish()

    def encode_chat(self, messages: Sequence[Message], limit: int) -> list[int]:
        return self.encode_chat_at(Chat(messages), [], limit).token_ids.tolist()

    def encode_chat_at(
        self, chat: Chat, points: Sequence[MessagePosition | ToolPosition], limit: int
    ) -> EncodedChat:
        return self.begin_chat(chat, points, limit).finish()

    def begin(self, text: str, limit: int, memory: Memory = NO_MEMORY) -> Pending[list[int]]:
        """Begins to tokenize a raw prompt. Its author lays it out, so markers in it are control tokens."""
        self._check_size([text], limit)

        def framed(own: "array[int]") -> list[int]:
            ids = [*self._before, *own, *self._after]
            return ids[1:] if ids[:2] == [self._bos_token_id] * 2 else ids

        return self._tokens_of(self._control.apply(text), [], limit, memory).then(
            lambda found: framed(found[0])
        )

    def begin_chat(
        self,
        chat: Chat,
        points: Sequence[MessagePosition | ToolPosition],
        limit: int,
        memory: Memory = NO_MEMORY,
    ) -> Pending[EncodedChat]:
        """Begins to tokenize a chat, in whose messages markers stay text, and to find its `points`.

        Offsets never fall, however the template orders them, and leave out a token that spans the point.
        The template always runs on the whole chat, since a new turn may change how it shows any earlier one.
        """
        if len(chat.messages) > limit:
            raise _too_long(limit)
        images = self._laid_out(chat)
        now = local_time()  # once, or a date that changed between two renderings would pass for a point
        self._check_size(chat.texts(), limit)
        (text, layout, ignored), shown = self._render(chat, images, now)  # with BOS, if the model wants one
        others = (self._render(perturbed_after(chat, point), images, now)[0].text for point in points)
        cuts = list(accumulate((common_length(text, other) for other in others), max))

        def with_images(ids: "array[int]", offsets: list[int]) -> EncodedChat:
            if not images:
                return EncodedChat(ids, offsets, layout, ignored, NO_IMAGES)
            placed = self._placed(images, shown, ids, limit)
            wide = placed.widened(ids, self._image_placeholder)
            return EncodedChat(wide, list(map(placed.widened_offset, offsets)), layout, ignored, placed)

        return self._tokens_of(text, cuts, limit, memory).then(lambda found: with_images(*found))

    def has_more_markers(self, most: int, texts: list[str]) -> bool:
        return self._control.apply.occurs_over(most, texts)

    def encode_reply(self, text: str) -> list[int]:
        """Tokenize part of a reply as the model would write it."""
        escaped_text = self._reply_marker.sub(lambda found: self._control.placeholders[found[0]], text)
        ids = self._inner.encode(escaped_text, add_special_tokens=False).ids
        return [self._marker_ids.get(token_id, token_id) for token_id in ids]

    def token_bytes(self, token_id: int) -> bytes:
        return self._decoder.read(self._inner.id_to_token(token_id) or "")

    @property
    def drops_first_space(self) -> bool:
        """Whether a space at the start of a text is padding, which decoding leaves out."""
        return self._decoder.drops_first_space

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        ids = range(other.vocab_size)
        return all(self.token_bytes(one) == other.token_bytes(one) for one in ids)

    def visible_bytes(self, token_id: int) -> bytes:
        """What the token adds to a reply: nothing, if it is a control token."""
        return b"" if token_id in self.silent_token_ids else self.token_bytes(token_id)

    def _laid_out(self, chat: Chat) -> list[LaidOutImage]:
        if self._processor and self.takes_images:
            return [LaidOutImage.of(image, self._processor) for image in chat.images]
        if chat.images:
            raise InvalidRequestError("This model takes no images.", param=chat.images[0].param)
        return []

    def _placed(
        self, images: list[LaidOutImage], shown: list[LaidOutImage], token_ids: Sequence[int], limit: int
    ) -> PromptImages:
        """Finds the tiles of the images that are `shown`, in a prompt that has one token for each tile."""
        places = [at for at, token_id in enumerate(token_ids) if token_id == self._image_token_id]
        tiles = [tile for image in shown for tile in image.layout.tiles]
        if len(token_ids) + sum(tile.tokens - 1 for tile in tiles) > limit:
            raise _too_long(limit)
        lost = [image for image in images if not any(image is one for one in shown)]
        if lost or len(places) != len(tiles):
            param = (lost or images)[0].file.param
            message = f"The model's chat template cannot show an image in the place of '{param}'."
            raise InvalidRequestError(message, param=param)
        return PromptImages(shown, places)

    def _render(
        self, chat: Chat, images: list[LaidOutImage], now: datetime
    ) -> tuple[RenderedPrompt, list[LaidOutImage]]:
        """The prompt with its images laid out, and those in the order in which it shows them."""
        if self._renderer is None:
            raise InvalidRequestError(
                "This model has no chat template; send it a plain prompt.", param="messages"
            )
        try:
            prompt = self._renderer.prompt_for(chat, now)
        except TemplateError as error:
            message = f"The model's chat template refused the messages: {self._quoted.undo(str(error))}"
            raise InvalidRequestError(message, param="messages") from error
        text, shown = prompt.text, []
        if images:
            pieces = list(ImageMarkers(images[0].processor.marker, chat.images).split(text))
            shown = [images[piece] for piece in pieces if isinstance(piece, int)]
            text = "".join(one if isinstance(one, str) else images[one].layout.text for one in pieces)
        return prompt._replace(text=self._quoted.undo(self._control.apply(text))), shown

    def _check_size(self, texts: list[str], limit: int) -> None:
        """Refuses what cannot fit, before templates and placeholders grow it."""
        if sum(map(len, texts)) > limit * self._longest_token or self.has_more_markers(limit, texts):
            raise _too_long(limit)

    def _tokens_of(
        self, text: str, cuts: list[int], limit: int, memory: Memory
    ) -> "Pending[tuple[array[int], list[int]]]":
        segments = SegmentedText(text, cuts, self._separators, self._marker_ids, memory)

        def finish() -> "tuple[array[int], list[int]]":
            try:
                return segments.encode(WindowedEncoder(self._inner, self._longest_token), limit)
            except TooManyTokensError:
                raise _too_long(limit) from None

        return Pending(segments.new_bytes, finish)

    def _add_placeholders(self, markers: dict[int, tokenizers.AddedToken]) -> dict[int, int]:
        """Adds each marker's placeholder to the vocabulary. Returns the markers' ids by placeholder id."""
        self._inner.add_special_tokens([token.content for token in markers.values()])
        self._inner.encode_special_tokens = True
        placeholders = {
            token_id: tokenizers.AddedToken(
                self._control.placeholders[token.content],
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in markers.items()
        }
        self._inner.add_tokens(list(placeholders.values()))
        ids = {token.content: at for at, token in self._inner.get_added_tokens_decoder().items()}
        return {ids[token.content]: token_id for token_id, token in placeholders.items()}


def _too_long(limit: int) -> ContextLengthError:
    message = f"This model's maximum context length is {limit} tokens, and the prompt is longer."
    return ContextLengthError(message, param="prompt")
