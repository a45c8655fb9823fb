"""What a new HTTP worker does first. The supervisor imports this too, so the app is imported only later."""

import multiprocessing
import os
import signal
import threading
from typing import TYPE_CHECKING, Any

from saltgate.engine.garbage import making_permanent_objects

if TYPE_CHECKING:
    from litestar import Litestar


def start_worker(*arguments: Any) -> "Litestar":
    """Takes the `arguments` of `load_app`."""
    os.setsid()  # which keeps the terminal's Ctrl-C away
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with making_permanent_objects():
        from saltgate.gateway.server.worker import load_app

        return load_app(*arguments)


def _stop_with_parent() -> None:
    """A worker whose supervisor was killed must not go on holding the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
