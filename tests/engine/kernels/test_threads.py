import subprocess
import sys

from tests.support.kernels import cpu_kernels

# One kernel lets go of the interpreter lock and the other does not.
TWO_CALLERS = """
from concurrent.futures import ThreadPoolExecutor
import torch
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.kernels.cpu.kernels import CpuKernels

kernels, x, weight = CpuKernels("portable", 1), torch.randn(4, 256), torch.ones(256)
product = kernels.int8_product(to_int8(torch.randn(256, 256)))

def repeat(call):
    first = call()
    return all(torch.equal(call(), first) for _ in range(2000))

with ThreadPoolExecutor(2) as threads:
    assert all(threads.map(repeat, [lambda: product(x), lambda: kernels.add_rms_norm(x, None, weight, 1e-6)]))
"""


def test_two_threads_take_turns_at_the_cpu_kernels(missing):
    cpu_kernels("portable", missing)
    # In a process of its own, because a deadlock would stop every thread of this one.
    subprocess.run([sys.executable, "-c", TWO_CALLERS], check=True, timeout=120)
