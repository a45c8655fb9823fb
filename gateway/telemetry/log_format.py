"""The forms of a log. Settings need them before the logging library is loaded."""

from typing import Literal

LogFormat = Literal["auto", "json", "text"]
