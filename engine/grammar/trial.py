"""A process that tries grammars out, since a schema can make the compiler run for long, or crash.

It reads a line of JSON with a grammar, and answers with one that holds the error, which may be empty, and
the seconds of processor time that it took.
"""

import json
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_SECONDS = 2

_NICENESS = 10
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 2 << 20  # less than the engine's threads have, so that what passes here passes there


def _answer_each_line() -> None:
    tokenizer, limits = LLTokenizer("byte"), LLParserLimits(verbose_errors=False)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal ends the process, even inside Rust
        began = time.process_time()
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0, limits=limits)
        matcher.compute_bitmask()
        print(json.dumps([matcher.get_error()[:4000], time.process_time() - began]), flush=True)


def _lower_priority() -> None:
    """Keeps a hard schema from taking a core from an engine on this machine, which would slow its streams."""
    os.nice(_NICENESS)
    with suppress(OSError):  # Linux may share the processor among sessions first
        os.setsid()
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _lower_priority()
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_each_line).start()
