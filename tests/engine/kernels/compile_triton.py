"""Compiles each Triton kernel for one GPU architecture, with the arguments that the engine really passes.

It needs a process of its own, in which Triton is not in interpreter mode.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from engine.kernels.triton import TritonKernels
from tests.engine.kernels.cases import BLOCKS, batch_of

TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.int32: "*i32"}
TYPES |= {int: "i32", float: "fp32"}


def compile_instead_of_running(kernel, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    types = [TYPES[getattr(value, "dtype", type(value))] for value in arguments]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(named), strict=True))
    # As at a real launch, tensors are known to be aligned, which changes how loads are pipelined.
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, kind in enumerate(types) if kind.startswith("*")
    }
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, named, aligned), target=target, options=options)
    report = {
        "kernel": kernel.__name__,
        "type": types[0],
        "cubin_bytes": len(compiled.asm["cubin"]),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead_of_running
    kernels = TritonKernels()
    # The shapes of Llama 3 8B, of SmolLM2 360M and of SmolLM2 135M.
    for dtype, heads, kv_heads, size in [
        (torch.bfloat16, 32, 8, 128),
        (torch.float16, 15, 5, 64),
        (torch.float32, 9, 3, 64),
    ]:
        cache = kernels.allocate_kv((BLOCKS, kv_heads, 16, size), dtype, torch.device("cpu"))
        for spans in ([(0, 0, 64)], [(0, 64, 65)]):
            batch = batch_of(spans, 16, "cpu")
            hidden = torch.empty(len(batch.positions), heads * size, dtype=dtype)
            kernels.add_rms_norm(hidden, hidden if len(hidden) > 1 else None, hidden[0], 1e-5)
            kernels.silu_gate(hidden)
            qkv = hidden.new_empty(len(hidden), (heads + 2 * kv_heads) * size)
            kernels.attention(
                kernels.rope_and_store(qkv, torch.empty(128, size), cache, batch), cache, batch, 0.1
            )
