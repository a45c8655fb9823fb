"""The requests to send: made up, or read from a file."""

import random
from dataclasses import dataclass
from typing import Any

import msgspec

from saltgate.billing.core.errors import InvalidInputError
from saltgate.gateway.json_lines import LineReader

Body = dict[str, Any]

# Most tokenizers spell each of these, after a space, as one token.
_WORDS = (
    "air back bank bed bird boat body book box bread car case cat child city cloud day dog door earth end "
    "eye face farm field fire fish floor food foot friend game garden glass gold group hand head hill home "
    "horse house idea island job key king lake land leaf life light line map milk money month moon music "
    "name night number oil page paper park plant point rain river road rock room salt school sea ship sky "
    "snow song sound star stone story street sun table time town train tree voice wall water week wind word"
)
_TOKEN_IDS = range(1000, 30_000)  # past the control tokens, and within any vocabulary in use


@dataclass(frozen=True, kw_only=True)
class Synthetic:
    """Made-up traffic. Lengths are drawn evenly, and each prompt follows one of `prefixes` beginnings."""

    input_tokens: range
    output_tokens: range
    prefix_tokens: int = 0
    prefixes: int = 1
    as_token_ids: bool = False
    ignore_eos: bool = True

    def bodies(self, count: int, seed: int) -> list[Body]:
        """Make `count` requests. Their lengths do not depend on the seed, so all runs do the same work."""
        chance, lengths = random.Random(seed), random.Random(0)
        vocabulary: Any = _TOKEN_IDS if self.as_token_ids else _WORDS.split()
        shared = [chance.choices(vocabulary, k=self.prefix_tokens) for _ in range(self.prefixes)]
        bodies = []
        for index in range(count):
            own = chance.choices(vocabulary, k=lengths.choice(self.input_tokens))
            tokens = shared[index % self.prefixes] + own
            body: Body = {"max_tokens": lengths.choice(self.output_tokens), "temperature": 0}
            if self.as_token_ids:
                body["prompt"] = tokens
            else:
                body["messages"] = [{"role": "user", "content": " ".join(tokens)}]
            bodies.append(body | {"ignore_eos": True} if self.ignore_eos else body)
        return bodies


def read_traffic(content: bytes) -> list[Body]:
    """Read JSON Lines, each the body of a Chat or Completions request, or with one as its `body`."""
    if not (lines := LineReader().read(content, is_last=True)):
        raise InvalidInputError("The traffic has no requests.")
    return [_body(number, line) for number, line in lines]


def _body(number: int, line: str) -> Body:
    try:
        given = msgspec.json.decode(line, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"Line {number} is not one whole JSON object: {error}.") from None
    body = given.get("body", given)
    if not isinstance(body, dict) or ("messages" in body) == ("prompt" in body):
        raise InvalidInputError(f"Line {number} must have either 'messages' or 'prompt'.")
    return body
