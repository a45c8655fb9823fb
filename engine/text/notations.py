"""The notations in which models write a call's arguments. Each has a reader, and rules in `grammar`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class JsonNotation:
    example = "<arguments as a JSON object>"

    def write(self, key: str, value: str) -> str:
        """Arguments that are one `key`, with a `value` that needs no quotes."""
        return f'{{"{key}": {value}}}'


@dataclass(frozen=True)
class TagNotation:
    """Each argument is its key between `key` and `end_key`, its value, and `end_value`. `end` follows all.

    A string has no quotes, and any other value is JSON.
    """

    key: str
    end_key: str
    end_value: str
    end: str

    @property
    def example(self) -> str:
        return self.write("<key>", "<value>")

    def write(self, key: str, value: str) -> str:
        return f"{self.key}{key}{self.end_key}{value}{self.end_value}{self.end}"


@dataclass(frozen=True)
class QuoteNotation:
    """Like JSON, but keys are bare, and a string is its text, with no escapes, between two of `quote`."""

    quote: str

    @property
    def example(self) -> str:
        return self.write("<key>", f"{self.quote}<value>{self.quote}")

    def write(self, key: str, value: str) -> str:
        return f"{{{key}:{value}}}"


Notation = JsonNotation | TagNotation | QuoteNotation

JSON = JsonNotation()
