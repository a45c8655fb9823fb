"""The `saltgate` command, on a clock that is ahead by the seconds in a file, so that a month can end.

Each HTTP worker runs this module again as it starts, before it imports anything that takes the clock.
"""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from saltgate.billing.core import clock

FILE_VARIABLE = "CLOCK_SHIFT_FILE"


def set_clock(file: Path, moment: datetime) -> None:
    (draft := file.with_suffix(".new")).write_text(str((moment - datetime.now(UTC)).total_seconds()))
    draft.replace(file)


def _shifted_clock() -> datetime:
    return datetime.now(UTC) + timedelta(seconds=float(Path(os.environ[FILE_VARIABLE]).read_text()))


if FILE_VARIABLE in os.environ:
    clock.system_clock = _shifted_clock

if __name__ == "__main__":
    from saltgate.gateway.entry import main

    main()
