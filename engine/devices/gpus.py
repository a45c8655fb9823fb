"""Why a machine's NVIDIA GPU cannot be used, which torch itself does not say."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_TIMEOUT_SECONDS = 20
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by the major version of CUDA


def why_unusable() -> str | None:
    """The reason why torch cannot use the GPU, or `None` if it can or there is none."""
    if torch.cuda.is_available():
        return _too_old()
    if not (torch.cuda.device_count() or _nvidia_smi("-L") or _is_on_the_bus()):
        return None
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA; install its CUDA build"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides it"
    if cause := _old_driver(torch.version.cuda):
        return cause
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (RuntimeError, AssertionError) as error:
        return f"torch cannot start CUDA {torch.version.cuda}: {' '.join(str(error).split())}"
    return "CUDA shows torch no device; check CUDA_VISIBLE_DEVICES"


def _too_old() -> str | None:
    built_for = torch.cuda.get_arch_list() if torch.version.cuda else []
    oldest = min((int(name.partition("_")[2].rstrip("af")) for name in built_for), default=0)
    if not oldest or (capability := torch.cuda.get_device_capability()) >= divmod(oldest, 10):
        return None
    return (
        f"it has compute capability {capability[0]}.{capability[1]}, and torch {torch.__version__} is built "
        f"for {oldest / 10} and later; install a build for an older CUDA"
    )


def _old_driver(cuda: str) -> str | None:
    installed = re.match(r"(\d+)[.\d]*", _nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader"))
    if not installed or int(installed[1]) >= (needed := _OLDEST_DRIVERS.get(cuda.partition(".")[0], 0)):
        return None
    return (
        f"its driver is {installed[0]}, and torch {torch.__version__} needs {needed} or later for CUDA "
        f"{cuda}; update the driver, or install a build of torch for an older CUDA"
    )


def _nvidia_smi(*arguments: str) -> str:
    """What the driver's tool prints, or nothing if it is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=True
        ).stdout.strip()
    return ""


def _is_on_the_bus() -> bool:
    """Whether the PCI bus has an NVIDIA GPU, which it shows even without a driver."""
    with suppress(OSError):
        for device in _PCI_DEVICES.iterdir():
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS):
                return True
    return False
