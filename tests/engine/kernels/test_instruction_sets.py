"""The instruction sets that this processor may lack, against the torch reference, and the choice of one."""

import shutil
import subprocess
from copy import deepcopy

import pytest
import torch

from harness.batches import BLOCKS, batch_of, state_batch_of
from harness.matrices import to_block_fp8, to_mxfp4
from saltgate.engine.errors import ModelError
from saltgate.engine.formats.fp8 import FP8, Fp8Rows, to_fp8
from saltgate.engine.formats.int4 import Int4Groups, packed
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.formats.kv import INT4, KVTypes
from saltgate.engine.kernels.cpu import kernels as cpu
from saltgate.engine.kernels.layout import KVShape, LayerNorm, PackedBatch
from saltgate.engine.kernels.selection import select_kernels
from tests.support.attention import SCALE, assert_attends, assert_attends_to_latents, filled_latents
from tests.support.emulation import kernels as emulation
from tests.support.kernels import REFERENCE, WITH_BFLOAT16_DOT

CPU = torch.device("cpu")
MODELLED = ["avx512_bf16", "amx"]
ARM = ["portable", "arm_dotprod", "arm_i8mm"]
ROWS = [1, 2, 3, 4, 5, 7, 16, 17, 32, 71]


@pytest.fixture(scope="module")
def arm_driver(tmp_path_factory, missing):
    if not shutil.which("aarch64-linux-gnu-g++") or not shutil.which("qemu-aarch64"):
        missing("A compiler or an emulator for Arm", "apt-get install g++-aarch64-linux-gnu qemu-user")
    return emulation.build_for_arm(tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="module")
def model_driver(tmp_path_factory):
    return emulation.build_x86_model(tmp_path_factory.mktemp("x86_model"))


@pytest.fixture(params=[*MODELLED, *ARM])
def name(request):
    return request.param


@pytest.fixture
def emulated(request, name):
    torch.manual_seed(0)
    if name in MODELLED:
        command = [request.getfixturevalue("model_driver")]
    else:
        command = ["qemu-aarch64", "-cpu", "max", request.getfixturevalue("arm_driver")]
    with subprocess.Popen([*command, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        yield emulation.EmulatedKernels(name, driver)


def assert_same_for_any_rows(product, x, expected, atol, rtol):
    torch.testing.assert_close(whole := product(x), expected, atol=atol, rtol=rtol)
    assert [rows for rows in ROWS[:-1] if not torch.equal(product(x[:rows]), whole[:rows])] == []


def test_int8(emulated):
    # Eighths rotate without rounding, so both sides pick the same integers.
    weight, x = to_int8(torch.randn(77, 128)), torch.randint(-100, 100, (max(ROWS), 128)) / 8
    assert_same_for_any_rows(emulated.int8_product(weight), x, REFERENCE.int8_product(weight)(x), 0, 1e-6)


@pytest.mark.parametrize("name", ARM)
@pytest.mark.parametrize("group", [32, 64])
def test_int4(emulated, group):
    scales, zeros = torch.randn(45, 128 // group).half(), torch.randint(16, (45, 128 // group)).byte()
    weight = Int4Groups(packed(torch.randint(16, (45, 128))), scales, zeros)
    x = torch.randint(-127, 128, (max(ROWS), 128)) / 64
    x[:, ::32] = 127 / 64  # so that every group rounds to itself
    assert_same_for_any_rows(emulated.int4_product(weight), x, x @ weight.dense(128).T, 1e-3, 1e-5)


@pytest.mark.parametrize("name", ARM)
def test_mxfp4(emulated):
    weight, x = to_mxfp4(torch.randn(45, 64)), torch.randint(-127, 128, (max(ROWS), 64)) / 64
    x[:, ::32] = 127 / 64  # so that every group rounds to itself
    assert_same_for_any_rows(emulated.mxfp4_product(weight), x, x @ weight.dense(64).T, 1e-4, 1e-5)


@pytest.mark.parametrize("kind", ["bfloat16", "fp8", "block-fp8"])
def test_floats(emulated, name, kind):
    x, weight = torch.randn(max(ROWS), 71), torch.randn(45, 71)
    if kind == "fp8":
        product, dense = emulated.fp8_product(to_fp8(weight)), to_fp8(weight).dense(71)
    elif kind == "block-fp8":
        blocks = to_block_fp8(weight, 64)
        product, dense = emulated.block_fp8_product(blocks), blocks.dense(71)
    else:
        product, dense = emulated.dense_product(weight.bfloat16()), weight.bfloat16().float()
    rounded = x.bfloat16().float() if name in WITH_BFLOAT16_DOT else x
    assert_same_for_any_rows(product, x, rounded @ dense.T, 1e-4, 1e-5)


def test_every_fp8_number_is_read_exactly(emulated):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    weight = Fp8Rows(codes.view(torch.float8_e4m3fn)[:, None], torch.ones(len(codes)))
    assert torch.equal(emulated.fp8_product(weight)(torch.ones(1, 1)), weight.values.float().T)


@pytest.mark.parametrize(
    ("name", "keys", "values", "head_size", "block_size"),
    [
        *((name, torch.bfloat16, torch.bfloat16, 48, 16) for name in [*MODELLED, "arm_i8mm"]),
        *((name, torch.int8, torch.int8, 80, 16) for name in ("amx", "arm_dotprod")),
        *((name, FP8, INT4, 22, 7) for name in ("amx", "arm_i8mm")),
        ("amx", torch.float16, FP8, 16, 16),
        ("arm_dotprod", INT4, torch.float16, 16, 16),
    ],
    ids=str,
)
def test_attention(emulated, keys, values, head_size, block_size):
    cache = emulated.allocate_kv(KVShape(BLOCKS, 1, block_size, head_size), KVTypes(keys, values), CPU)
    for data, scales in (cache.keys, cache.values):
        (data if scales is None else scales).fill_(torch.nan)  # so that reading an unwritten slot shows
    stop, qkv = 270, torch.randn(270, 3 * head_size)
    queries = emulated.rope_and_store(
        qkv, torch.rand(stop, 4), cache, batch_of([(0, 0, stop)], block_size, CPU)
    )
    # More rows than one AMX block has, on both sides of a span's end.
    first = stop - 37
    whole = assert_attends(
        emulated, queries[first:], cache, batch_of([(0, first, stop)], block_size, CPU), 100
    )
    for start, end in [(first, first + 1), (254, 261)]:
        batch = batch_of([(0, start, end)], block_size, CPU)
        attended = emulated.attention(queries[start:end], cache, batch, SCALE, 100)
        assert torch.equal(attended, whole[start - first : end - first])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("amx", torch.int8), ("amx", FP8), ("avx512_bf16", torch.bfloat16), ("arm_dotprod", torch.int8)],
    ids=str,
)
def test_latent_attention(emulated, dtype):
    cache, queries, absorbed = filled_latents(cpu.CpuKernels("portable", 1), KVTypes(dtype, dtype), 262)
    assert_attends_to_latents(
        emulated, queries[250:], absorbed[250:], cache, batch_of([(0, 250, 262)], 16, CPU)
    )


def other_operations():
    """Each one's name, arguments and keywords."""
    x, update, weight = torch.randn(3, 70), torch.randn(3, 70), torch.randn(70)
    yield "add_rms_norm", (x, update, weight, 1e-2), {}
    yield "add_layer_norm", (x, update, LayerNorm(weight, torch.randn(70), 1e-2)), {}
    for activation in ("silu", "gelu", "gelu_erf", "sigmoid"):
        yield "activate", (x * 4, activation), {}
        yield "gate", (x * 4, update, activation), {}
    yield "rope_heads", (x, torch.randn(3, 18), 3, 22), {}
    for causal in (False, True):
        yield (
            "packed_attention",
            (torch.randn(73, 4 * 22), PackedBatch.of([3, 70], CPU), 2, 1, 0.3),
            {"causal": causal},
        )
    batch = state_batch_of([(-1, [-1, 0]), (1, [1])], CPU)
    yield "convolve", (x, torch.randn(4, 70), torch.randn(2, 3, 70), batch), {}
    decays, states = torch.stack([-torch.rand(2), torch.randn(2)]), torch.randn(2, 2, 14, 21)
    yield "delta_rule", (x, torch.randn(3, 4), decays, states, batch), {}
    draws = torch.tensor(
        [(0, 0, 1, 0, 0), (0.7, 3, 1, 0, 0.4), (2, 200, 0.8, 0.01, 0.9)], dtype=torch.float64
    )
    yield "draw", (torch.randn(3, 300) * 3, draws), {}


@pytest.mark.parametrize("name", ["arm_dotprod"])
def test_the_other_operations_on_arm(emulated):
    for operation, arguments, keywords in other_operations():
        outcomes = []
        for kernels in (emulated, REFERENCE):
            own = deepcopy(arguments)
            result = getattr(kernels, operation)(*own, **keywords)
            outcomes.append({operation: [result, *filter(torch.is_tensor, own)]})
        torch.testing.assert_close(*outcomes, atol=2e-5, rtol=2e-5)


def checks_of(*command):
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return [tuple(line.split(": ")) for line in lines]


@pytest.mark.parametrize(("processor", "count"), [("cortex-a53", 1), ("neoverse-n1", 2), ("max", 3)])
def test_an_arm_processor_is_offered_the_sets_that_it_has(arm_driver, processor, count):
    expected = [(name, "passed") for name in reversed(ARM[:count])]
    assert checks_of("qemu-aarch64", "-cpu", processor, arm_driver) == expected


def test_the_check_finds_wrong_results_and_outlives_illegal_instructions(model_driver):
    assert checks_of(model_driver) == [
        ("illegal", "an instruction was illegal"),
        ("illegal_too", "an instruction was illegal"),
        ("no_int8", "the int8 product gave wrong results"),
        ("no_attention", "attention over bfloat16 gave wrong results"),
        ("amx", "passed"),
        ("avx512_bf16", "passed"),
        ("portable", "passed"),
    ]


def test_every_set_of_this_processor_passes_its_check():
    assert {name: fault for name in cpu.instruction_sets() if (fault := cpu.fault_of(name))} == {}


def test_a_set_that_fails_its_check_is_passed_over_or_refused(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "instruction_sets", lambda: ["amx", "portable"])
    monkeypatch.setattr(cpu, "fault_of", {"amx": "an instruction was illegal"}.get)
    failure = "the amx kernels failed their check on this machine: an instruction was illegal"
    assert select_kernels("auto", CPU, 1).description == "C++ kernels (portable code)"
    assert caplog.messages == [f"{failure}; slower ones are used"]
    with pytest.raises(ModelError, match=failure):
        select_kernels("amx", CPU, 1)
    with pytest.raises(ModelError, match="cannot run the avx2 kernels; it has amx, portable"):
        select_kernels("avx2", CPU, 1)
