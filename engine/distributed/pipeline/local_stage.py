"""The process of an earlier stage on the engine's machine. Its arguments are its three sockets."""

import signal
import socket
import sys

import torch

from saltgate.engine.devices import machine
from saltgate.engine.distributed.lifetime import leave, run_then_leave
from saltgate.engine.distributed.pipeline.earlier_stage import EarlierStage
from saltgate.engine.distributed.pipeline.link import Link
from saltgate.engine.distributed.pipeline.messages import LoadStage, StageReply
from saltgate.engine.errors import ModelError


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as the engine does, for streams that drain
    machine.wake_when_orphaned()
    commands, inputs, outputs = (Link(socket.socket(fileno=int(one)), leave) for one in sys.argv[1:])
    load: LoadStage = commands.receive(LoadStage)
    if load.gpu is not None:
        torch.cuda.set_device(load.gpu)
    try:
        stage = EarlierStage(load.config, load.stage, is_remote=False)
    except ModelError as error:
        commands.send(StageReply(error=str(error)))
        signal.pause()  # for the engine to end it, which would otherwise report only that it is gone
    else:
        stage.serve(commands, inputs, outputs)


if __name__ == "__main__":
    run_then_leave(main)
