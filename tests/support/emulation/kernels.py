"""Kernels that this processor cannot run, behind the same methods as those that it can. See driver.cpp."""

import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from saltgate.engine.kernels.cpu import _native
from saltgate.engine.kernels.cpu.kernels import CpuKernels

HERE = Path(__file__).parent
NATIVE = HERE.parents[2] / "engine/kernels/cpu/native"
FLAGS = ["-std=c++17", "-O0", "-Wall", "-Wextra", "-Werror"]  # optimizing would take far longer than running
_NOT_SHARED = {"module.cpp", "instruction_set.cpp", "extension.cpp"}


def build_for_arm(folder):
    i8mm = [
        "-march=armv8.2-a+dotprod+i8mm+bf16",
        "-DBASE_SET=arm_dotprod",
        "-DHAS_BFLOAT16_DOT",
        "-DHAS_I8MM",
    ]
    sets = {
        "portable": ["instruction_set.cpp"],
        "arm_dotprod": ["instruction_set.cpp", "-march=armv8.2-a+dotprod"],
        "arm_i8mm": ["extension.cpp", *i8mm],
    }
    return _build(folder, ["aarch64-linux-gnu-g++", "-static"], [NATIVE], sets)


def build_x86_model(folder):
    """The sources of AVX-512 BF16 and AMX, on portable vectors and with a model of each instruction."""
    extension = ["extension.cpp", "-DBASE_SET=portable", "-DHAS_BFLOAT16_DOT"]
    sets = {"portable": ["instruction_set.cpp"], "avx512_bf16": extension, "amx": [*extension, "-DHAS_AMX"]}
    return _build(folder, ["g++"], [NATIVE, HERE / "x86_model"], sets)


def _build(folder, compiler, sources, sets):
    for source in sources:
        shutil.copytree(source, folder, dirs_exist_ok=True)
    # As one file, so that the standard headers are read only once.
    shared = [
        *sorted(one for one in folder.glob("*.cpp") if one.name not in _NOT_SHARED),
        HERE / "driver.cpp",
    ]
    (folder / "shared.cpp").write_text("".join(f'#include "{one}"\n' for one in shared))
    run = partial(subprocess.run, cwd=folder, check=True)
    for name, arguments in sets.items():
        run([*compiler, *FLAGS, f"-DINSTRUCTION_SET={name}", *arguments, "-c", "-o", f"{name}.o"])
    built, objects = [f"-DBUILT_{name}" for name in sets], [f"{name}.o" for name in sets]
    run(
        [
            *compiler,
            *FLAGS,
            *built,
            "-Wno-subobject-linkage",
            "-I.",
            "shared.cpp",
            *objects,
            "-pthread",
            "-o",
            "driver",
        ]
    )
    return folder / "driver"


def _in_panels(matrix):
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % _native.PANEL_WIDTH))
    return padded.view(-1, _native.PANEL_WIDTH, matrix.shape[1]).mT.contiguous()


def _words_in_panels(matrix):
    in_bytes = matrix.view(torch.uint8)
    return _in_panels(functional.pad(in_bytes, (0, -in_bytes.shape[1] % 4)).view(torch.int32))


def _bytes_of(argument):
    """For a tensor, its own memory, which must have no gaps."""
    if argument is None:
        return memoryview(b"")
    if not isinstance(argument, torch.Tensor):
        return memoryview(bytearray(struct.pack("d", argument)))
    return argument.as_strided([argument.numel()], [1]).view(torch.uint8).numpy().data


def _paged(kv, batch):
    names = {"uint8": "int4", "float8_e4m3fn": "fp8"}
    arguments = []
    for data, scales in (kv.keys, kv.values):
        name = str(data.dtype).removeprefix("torch.")
        arguments += data, scales, _native.Element[names.get(name, name)].value
    indices = batch.positions, batch.slots, batch.query_starts, batch.block_tables
    return *arguments, *kv.shape[1:], *indices, len(batch.positions), *batch.block_tables.shape


def _states(batch):
    return batch.query_starts, batch.sources, batch.targets, len(batch.targets), len(batch.sources)


class EmulatedKernels:
    def __init__(self, instruction_set, driver):
        self.instruction_set, self._driver = instruction_set, driver
        self.allocate_kv = CpuKernels("portable", 1).allocate_kv

    def _call(self, name, output, *inputs):
        arguments, pipe = [_bytes_of(one) for one in (output, *inputs)], self._driver.stdin
        pipe.write(f"{name} {len(arguments)}\n".encode())
        for one in arguments:
            pipe.writelines([struct.pack("Q", len(one)), one])
        pipe.flush()
        for one in filter(len, arguments):
            assert self._driver.stdout.readinto(one) == len(one), "the driver died"
        return output

    def _product(self, kind, outputs, *weights):
        return lambda x: self._call(kind, torch.full((len(x), outputs), torch.nan), x, *x.shape, *weights)

    def int8_product(self, weight):
        values, sums = weight.values, weight.values.sum(1, dtype=torch.int32)
        return self._product(
            "int8", len(values), _words_in_panels(values), weight.scales, sums, *values.shape, None
        )

    def int4_product(self, weight):
        (outputs, width), parts = weight.values.shape, (weight.scales, weight.zeros)
        grids = torch.cat([_in_panels(part).view(torch.uint8) for part in parts], dim=2)
        return self._product(
            "int4", outputs, _words_in_panels(weight.values), grids, outputs, 2 * width, weight.group
        )

    def fp8_product(self, weight):
        return self.dense_product(*weight)

    def mxfp4_product(self, weight):
        (outputs, width), exponents = weight.values.shape, _in_panels(weight.exponents)
        return self._product(
            "mxfp4", outputs, _words_in_panels(weight.values), exponents, outputs, 2 * width, 32
        )

    def block_fp8_product(self, weight):
        return self.dense_product(weight.values, _in_panels(weight.scales), weight.group)

    def dense_product(self, values, scales=None, group=None):
        panels = _words_in_panels(values)
        depth = panels.shape[1] * 4 // values.itemsize
        return self._product("floats", len(values), panels, scales, len(values), depth, group or depth)

    def rope_and_store(self, qkv, rotations, kv, batch):
        heads = qkv.shape[1] // kv.shape.head_size - 2 * kv.shape.kv_heads
        queries = torch.empty(len(qkv), heads, kv.shape.head_size)
        return self._call(
            "rope_and_store", queries, qkv, rotations, rotations.shape[1], heads, *_paged(kv, batch)
        )

    def attention(self, queries, kv, batch, scale, window=None, *, latent_queries=None):
        (tokens, heads, _), context = queries.shape, _paged(kv, batch)
        output = torch.empty(tokens, heads * kv.shape.value_size)
        return self._call("attention", output, queries, heads, scale, window or 0, *context, latent_queries)

    def packed_attention(self, qkv, batch, heads, kv_heads, scale, *, causal):
        size = qkv.shape[1] // (heads + 2 * kv_heads)
        settings = batch.starts, len(batch.starts) - 1, heads, kv_heads, size, scale, causal
        return self._call("packed_attention", torch.empty(len(qkv), heads * size), qkv, *settings)

    def add_rms_norm(self, x, update, weight, epsilon):
        return self._call("add_rms_norm", torch.empty_like(x), x, update, weight, epsilon, *x.shape)

    def add_layer_norm(self, x, update, norm):
        settings = norm.weight, norm.bias, norm.epsilon
        return self._call("add_layer_norm", torch.empty_like(x), x, update, *settings, *x.shape)

    def activate(self, x, activation):
        return self._call("activate", torch.empty_like(x), x, _native.Activation[activation].value, *x.shape)

    def gate(self, gates, x, activation):
        return self._call(
            "gate", torch.empty_like(x), gates, x, _native.Activation[activation].value, *x.shape
        )

    def rope_heads(self, x, rotations, heads, size):
        return self._call("rope_heads", x, rotations, rotations.shape[1], *x.shape, heads, size)

    def convolve(self, x, taps, history, batch):
        return self._call("convolve", torch.empty_like(x), x, taps, *taps.shape, history, *_states(batch))

    def delta_rule(self, qkv, rates, decays, states, batch):
        _, heads, key_size, value_size = states.shape
        key_heads = (qkv.shape[1] - heads * value_size) // (2 * key_size)
        inputs = qkv, rates, decays, states, key_heads, *states.shape[1:], *_states(batch)
        return self._call("delta_rule", torch.empty(len(qkv), heads * value_size), *inputs)

    def draw(self, logits, draws):
        return self._call("draw", torch.empty(len(logits), dtype=torch.int32), logits, *logits.shape, draws)
