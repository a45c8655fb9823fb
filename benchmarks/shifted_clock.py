"""The `saltgate` command, on a clock that is ahead by the seconds in a file, so that a month can end.

Each HTTP worker runs this module again as it starts, before it imports anything that takes the clock.
"""

import mmap
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from saltgate.billing.core import clock

FILE_VARIABLE = "CLOCK_SHIFT_FILE"


def set_clock(file: Path, moment: datetime) -> None:
    if not file.exists():
        file.write_bytes(bytes(8))
    _seconds_ahead(file)[0] = (moment - datetime.now(UTC)).total_seconds()


def advance_clock(file: Path, moment: datetime) -> None:
    """Unless it is later already."""
    set_clock(file, max(moment, _clock_of(file)()))


def _seconds_ahead(file: Path) -> "memoryview[float]":
    """The file's one number, mapped into memory, because a request asks the time again and again."""
    with file.open("r+b") as opened:
        return memoryview(mmap.mmap(opened.fileno(), 0)).cast("d")


def _clock_of(file: Path) -> clock.Clock:
    ahead = _seconds_ahead(file)
    return lambda: datetime.now(UTC) + timedelta(0, ahead[0])


if FILE_VARIABLE in os.environ:
    clock.system_clock = _clock_of(Path(os.environ[FILE_VARIABLE]))

if __name__ == "__main__":
    from saltgate.gateway.entry import main

    main()
