"""Keeps a model's turn markers apart from the same characters in somebody's message."""

import re
import secrets
from collections.abc import Iterable


class Disguise:
    """Swaps markers for stand-ins that nobody can guess, and back."""

    def __init__(self, markers: Iterable[str]) -> None:
        nonce = secrets.token_hex(12)
        # Letters and digits only, which every template filter leaves as they are.
        self.stand_ins = {marker: f"x{nonce}n{index}x" for index, marker in enumerate(markers)}
        self._markers = {stand_in: marker for marker, stand_in in self.stand_ins.items()}
        longest_first = sorted(self.stand_ins, key=len, reverse=True)
        self._marker_pattern = re.compile("|".join(map(re.escape, longest_first)) or r"(?!)")
        self._stand_in_pattern = re.compile(rf"x{nonce}n\d+x")

    def apply(self, text: str) -> str:
        return self._marker_pattern.sub(lambda found: self.stand_ins[found[0]], text)

    def undo(self, text: str) -> str:
        return self._stand_in_pattern.sub(lambda found: self._markers[found[0]], text)
