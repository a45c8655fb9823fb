"""Compiles each Triton kernel for one GPU architecture, with the arguments that the engine really passes.

It needs a process of its own, in which Triton is not in interpreter mode.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from engine.formats.fp8 import FP8, to_fp8
from engine.formats.int4 import to_int4
from engine.formats.int8 import to_int8
from engine.formats.kv import INT4, KVTypes
from engine.kernels.layout import KVShape
from engine.kernels.triton import TritonKernels
from harness.batches import BLOCKS, batch_of

ARCHITECTURE = int(sys.argv[1])
HAS_FP8 = ARCHITECTURE >= 89
CPU = torch.device("cpu")


def compile_instead_of_running(kernel, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    constants = {name: value for name, value in given.items() if name.isupper() or value is None}
    signature = {
        name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names
    }
    # As at a real launch, tensors are known to be aligned, which changes how loads are pipelined.
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"
    }
    target = GPUTarget("cuda", ARCHITECTURE, 32)
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned), target=target, options=options
    )
    report = {
        "kernel": kernel.__name__,
        "type": next(iter(signature.values())),
        "cubin_bytes": len(compiled.asm["cubin"]),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }
    print(json.dumps(report))


def launch_layer(kernels, dtype, heads, kv_heads, size, types):
    cache = kernels.allocate_kv(KVShape(BLOCKS, kv_heads, 16, size), types, CPU)
    for spans in ([(0, 0, 64)], [(0, 64, 65)]):
        batch = batch_of(spans, 16, CPU)
        hidden = torch.empty(len(batch.positions), heads * size, dtype=dtype)
        kernels.add_rms_norm(hidden, hidden if len(hidden) > 1 else None, hidden[0], 1e-5)
        kernels.silu_gate(hidden)
        qkv = hidden.new_empty(len(hidden), (heads + 2 * kv_heads) * size)
        kernels.attention(
            kernels.rope_and_store(qkv, torch.empty(128, size), cache, batch), cache, batch, 0.1
        )


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead_of_running
    kernels = TritonKernels(CPU)
    # The shapes of Llama 3 8B, of SmolLM2 360M and of SmolLM2 135M.
    launch_layer(kernels, torch.bfloat16, 32, 8, 128, KVTypes(torch.bfloat16, torch.bfloat16))
    launch_layer(kernels, torch.float16, 15, 5, 64, KVTypes(FP8 if HAS_FP8 else torch.int8, INT4))
    launch_layer(kernels, torch.float32, 9, 3, 64, KVTypes(torch.float32, torch.float32))
    weight = torch.ones(256, 4096)
    products = [kernels.int8_product(to_int8(weight)), kernels.int4_product(to_int4(weight))]
    for product in products + [kernels.fp8_product(to_fp8(weight))] * HAS_FP8:
        for rows in (1, 100, 1000):
            product(torch.empty(rows, 4096, dtype=torch.bfloat16))
    kernels.draw(torch.empty(1, 128_256), torch.empty(1, 5, dtype=torch.float64))
