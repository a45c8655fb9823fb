"""Every format on every kind of kernels gives the same bits with its weights offloaded, and after swaps."""

from types import SimpleNamespace

import pytest
import torch

from saltgate.engine.kernels.layout import Routing
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.offloading.memory import MappedMemory, PinnedMemory
from saltgate.engine.offloading.offloader import Offloader
from tests.engine.kernels.test_experts import KINDS, QUANTIZERS
from tests.support.kernels import REFERENCE, TRITON_DEVICE, cpu_kernels

WIDTH, INNER = 64, 32


def routing_to(experts, device):
    chosen = torch.tensor(experts, dtype=torch.int32, device=device)
    return Routing(chosen, torch.ones(chosen.shape, device=device))


def test_count_experts(subject):
    counters = torch.tensor([5, 0, 0, 2**40], pin_memory=subject.device.type == "cuda")
    expected = counters.clone()
    for experts in ([[0, 3]], [[3, 1], [1, 0]] * 300):
        subject.kernels.count_experts(routing_to(experts, subject.device), counters)
        REFERENCE.count_experts(routing_to(experts, subject.device), expected)
    assert counters.tolist() == expected.tolist() == [7, 1, 0, 2**40 + 2]


@pytest.fixture(params=["reference", "native", "triton"])
def placed(request, missing, tmp_path):
    """The reference and Triton get a GPU's kind of memory, in which a swap changes addresses."""
    if request.param == "native":
        return cpu_kernels("portable", missing), torch.device("cpu"), MappedMemory(tmp_path)
    kernels = Kernels()
    if request.param == "triton":
        kernels = pytest.importorskip("saltgate.engine.kernels.triton").TritonKernels(TRITON_DEVICE)
    return kernels, TRITON_DEVICE, PinnedMemory(0, TRITON_DEVICE)


@pytest.mark.parametrize("kind", KINDS)
def test_products_and_a_mixture(placed, kind):
    kernels, device, memory = placed
    shapes = (2 * INNER, WIDTH), (WIDTH, INNER)
    weights = [[torch.randn(shape, device=device) / 8 for shape in shapes] for _ in range(3)]
    product, quantize = getattr(kernels, f"{kind}_product"), QUANTIZERS.get(kind, torch.clone)

    def load(index):
        return [product(quantize(one)) for one in weights[index]]

    offloader = Offloader({"experts": 1, "mixer": 1}, memory, SimpleNamespace(kernels=kernels, device=device))
    mixture = offloader.mixture(3, load, "silu")
    with offloader.loading("mixer"):
        lone, _ = load(0)
    x, routing = torch.randn(1, WIDTH, device=device), routing_to([[0, 2]], device)
    expected = kernels.mixture(*zip(*map(load, range(3)), strict=True))(x, routing)
    assert torch.equal(lone(x), load(0)[0](x))
    assert torch.equal(mixture(x, routing), expected)
    first, _, last = offloader.placed.experts
    assert (first.is_resident, last.is_resident, first.size > 0) == (False, True, True)
    offloader.placed._swap(last, first)
    assert torch.equal(mixture(x, routing), expected)
