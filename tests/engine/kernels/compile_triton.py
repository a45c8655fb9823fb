"""Compiles each Triton kernel for sm_80 and sm_90, with the arguments that the engine really passes.

It needs a process of its own, in which Triton is not in interpreter mode. A kernel's further variants
are compiled for sm_90 too only if they use tensor cores or fp8, which is where the two differ. CI
leaves out sm_90 for those that use only tensor cores.
"""

import gc
import json
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from harness.batches import BLOCKS, batch_of, state_batch_of
from harness.matrices import to_block_fp8, to_mxfp4
from saltgate.engine.formats.fp8 import FP8, to_fp8
from saltgate.engine.formats.int4 import to_int4
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.formats.kv import INT4, KVTypes
from saltgate.engine.kernels.activations import ClampedSwiglu
from saltgate.engine.kernels.layout import KVShape, LayerNorm, PackedBatch, Routing, RoutingRule, WeightMemory
from saltgate.engine.kernels.triton import TritonKernels
from tests.support.sweeps import IS_THOROUGH

CPU, META = torch.device("cpu"), torch.device("meta")
LAUNCHES, KERNELS = set(), set()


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
    if (launch := repr((kernel.__name__, signature, constants, options))) in LAUNCHES:
        return
    LAUNCHES.add(launch)

    def compile_for(architecture):
        source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32)
        compiled = triton.compile(source, target=target, options=options)
        report = {
            "architecture": architecture,
            "kernel": kernel.__name__,
            "type": next(iter(signature.values())),
            "cubin_bytes": len(compiled.asm["cubin"]),
            "shared_bytes": compiled.metadata.shared,
            "tensor_cores": "mma" in compiled.asm["ptx"],
        }
        print(json.dumps(report))
        return report

    needs_sm_90 = "*fp8e4nv" in signature.values()
    if needs_sm_90 or (compile_for(80)["tensor_cores"] and IS_THOROUGH) or kernel.__name__ not in KERNELS:
        compile_for(90)
    KERNELS.add(kernel.__name__)


def launch_layer(kernels, dtype, heads, kv_heads, size, types):
    for rows in (64, 1):
        hidden = empty(rows, heads * size, dtype=dtype)
        kernels.add_rms_norm(hidden, hidden if rows > 1 else None, hidden[0].float(), 1e-5)
        kernels.gate_halves(hidden, "silu")
        launch_attention(kernels, dtype, heads, kv_heads, size, types, rows=rows, turned=size)


def launch_attention(
    kernels,
    dtype,
    heads,
    kv_heads,
    size,
    types,
    *,
    rows,
    turned,
    window=None,
    has_image=False,
    has_sinks=False,
):
    cache = kernels.allocate_kv(KVShape(BLOCKS, kv_heads, 16, size), types, CPU)
    batch, qkv = batch_of([(0, 0, rows)], 16, CPU), empty(rows, (heads + 2 * kv_heads) * size, dtype=dtype)
    batch = replace(batch, last_visible=batch.positions) if has_image else batch
    queries = kernels.rope_and_store(qkv, torch.empty(128, turned), cache, batch)
    kernels.attention(queries, cache, batch, 0.1, window, torch.empty(heads) if has_sinks else None)


def launch_latents(kernels, heads, rope_size, latent_size):
    cache = kernels.allocate_kv(
        KVShape(BLOCKS, 1, 16, rope_size, latent_size), KVTypes(*[torch.bfloat16] * 2), CPU
    )
    batch = batch_of([(0, 0, 1)], 16, CPU)
    kernels.store_latents(empty(1, latent_size + rope_size), torch.empty(128, rope_size), cache, batch)
    kernels.attention(
        empty(1, heads, rope_size), cache, batch, 0.1, latent_queries=empty(1, heads * latent_size)
    )


def launch_encoder(kernels, heads, kv_heads, size, *, causal):
    hidden, qkv = empty(64, heads * size), empty(64, (heads + 2 * kv_heads) * size)
    kernels.add_layer_norm(hidden, None if causal else hidden, LayerNorm(hidden[0], hidden[0], 1e-6))
    kernels.activate(hidden, "gelu_erf")
    kernels.rope_heads(qkv, torch.empty(64, size), heads + kv_heads, size)
    kernels.packed_attention(qkv, PackedBatch.of([64], CPU), heads, kv_heads, 0.1, causal=causal)


def launch_mixture(kernels, product_of, experts, chosen, hidden, inner, rows, activation="silu"):
    shapes = (2 * inner, hidden), (hidden, inner)
    mixture = kernels.mixture(*([product_of(empty(*shape))] * experts for shape in shapes), activation)
    mixture(
        empty(rows, hidden), kernels.route(empty(rows, experts, dtype=torch.float32), RoutingRule(chosen))
    )


def launch_router_and_shared_expert(kernels):
    """DeepSeek V3's router, and Qwen3.5's gate."""
    x, for_each = empty(1, 7168), empty(256, dtype=torch.float32)
    logits = kernels.wide_product(empty(256, 7168))(x)
    kernels.route(logits, RoutingRule(8, "sigmoid", True, 8, 4, for_each, for_each))
    kernels.add_gated(x, x, logits[:, :1])


def launch_recurrence(kernels, key_heads, heads, size):
    channels = (2 * key_heads + heads) * size
    for tokens in (64, 1):
        batch = state_batch_of([(0, [-1] * tokens)], CPU)
        qkv = kernels.convolve(
            empty(tokens, channels), torch.empty(4, channels), torch.empty(1, 3, channels), batch
        )
        states = torch.empty(1, heads, size, size)
        kernels.delta_rule(qkv, empty(tokens, 2 * heads), torch.empty(2, heads), states, batch)


def empty(*shape, dtype=torch.bfloat16):
    """It takes no memory."""
    return torch.empty(shape, dtype=dtype, device=META)


if __name__ == "__main__":
    gc.disable()  # it would walk all of torch again and again
    triton.JITFunction.run = compile_instead_of_running
    kernels = TritonKernels(CPU)
    # The shape of Llama 3 8B. The other types have narrow heads, which compile sooner.
    launch_layer(kernels, torch.bfloat16, 32, 8, 128, KVTypes(torch.bfloat16, torch.bfloat16))
    for keys in (torch.int8, FP8):
        launch_layer(kernels, torch.float16, 15, 5, 32, KVTypes(keys, INT4))
    launch_layer(kernels, torch.float32, 9, 3, 16, KVTypes(torch.float32, torch.float32))
    weight = torch.ones(256, 4096)
    products = [kernels.int8_product(to_int8(weight)), kernels.int4_product(to_int4(weight))]
    for product in [*products, kernels.fp8_product(to_fp8(weight))]:
        for rows in (1, 100, 1000):
            product(torch.empty(rows, 4096, dtype=torch.bfloat16))
    kernels.block_fp8_product(to_block_fp8(weight))(empty(1000, 4096))
    kernels.mxfp4_product(to_mxfp4(weight))(empty(1, 4096))
    # Heads of 256: Gemma 3 4B's with its window, and Qwen3.5's, of which a quarter is turned.
    wide, narrow = KVTypes(torch.bfloat16, torch.bfloat16), KVTypes(torch.int8, torch.int8)
    launch_attention(
        kernels, torch.bfloat16, 8, 4, 256, wide, rows=64, turned=256, window=1024, has_image=True
    )
    launch_attention(kernels, torch.bfloat16, 16, 4, 256, narrow, rows=1, turned=64)
    # The widest heads, those of Gemma 4 31B's global layers, with gpt-oss's sinks in the same variant.
    launch_attention(kernels, torch.bfloat16, 32, 4, 512, wide, rows=64, turned=512, has_sinks=True)
    kernels.add_and_scale(empty(1, 5376), empty(1, 5376), 0.5)
    kernels.scale_rows(empty(1, 32, 128), torch.empty(8), torch.empty(1, dtype=torch.int32))
    kernels.norm_heads(empty(1, 4096), empty(12, 256, dtype=torch.float32), 1e-6)
    kernels.gate_halves(empty(1, 2 * 10_240), "gelu")
    kernels.gate(empty(1, 4096), empty(1, 4096), "sigmoid")
    launch_recurrence(kernels, 16, 32, 128)
    launch_latents(kernels, 128, 64, 512)  # DeepSeek V3's
    # The vision tower of Qwen3-VL, and Qwen3-Embedding.
    launch_encoder(kernels, 16, 16, 72, causal=False)
    launch_encoder(kernels, 16, 8, 128, causal=True)
    # The experts of Qwen3 30B and of Mixtral. Between them, the formats meet each way of grouping.
    qwen, mixtral = (128, 8, 2048, 768), (8, 2, 4096, 14_336)

    def biased(weight):
        return kernels.with_bias(kernels.dense_product(weight), weight[:, 0])

    launch_mixture(kernels, biased, *mixtral, rows=1000, activation=ClampedSwiglu(1.702, 7.0))
    offloaded = WeightMemory(lambda values: values, lambda held: empty(len(held), dtype=torch.int64))
    with kernels.keeping_weights_in(offloaded):
        launch_mixture(kernels, lambda weight: kernels.int8_product(to_int8(weight)), *qwen, rows=1)
    kernels.count_experts(Routing(empty(1, 8, dtype=torch.int32), None), empty(128, dtype=torch.int64))
    launch_mixture(kernels, lambda weight: kernels.int4_product(to_int4(weight)), *qwen, rows=16)
    launch_router_and_shared_expert(kernels)
    kernels.draw(torch.empty(1, 128_256), torch.empty(1, 5, dtype=torch.float64))
    kernels.probabilities(torch.empty(1, 128_256), torch.empty(1, 5, dtype=torch.float64))
    counts = torch.empty(1, 2, 8192, dtype=torch.int32)
    kernels.penalize(torch.empty(1, 128_256), counts, torch.empty(1, 17, dtype=torch.float64))
