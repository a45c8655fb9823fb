"""Every implementation of routing and of the grouped product of experts, against the torch reference."""

from functools import partial

import pytest
import torch

from harness.matrices import to_block_fp8, to_mxfp4
from saltgate.engine.formats.fp8 import to_fp8
from saltgate.engine.formats.int4 import to_int4
from saltgate.engine.formats.int8 import to_int8
from saltgate.engine.kernels.activations import ClampedSwiglu
from saltgate.engine.kernels.layout import Routing, RoutingRule
from saltgate.engine.kernels.reference.kernels import Kernels
from tests.support.kernels import REFERENCE, TOLERANCES, triton_types_in_turn

QUANTIZERS = {
    "int8": to_int8,
    "int4": to_int4,
    "fp8": to_fp8,
    "block_fp8": partial(to_block_fp8, group=32),
    "mxfp4": to_mxfp4,
}
KINDS = [*QUANTIZERS, "dense"]
EXPERTS, WIDTH, INNER = 4, 70, 41
CLAMPED = ClampedSwiglu(1.702, 1.5)


def experts_of(kernels, kind, dtype=torch.bfloat16, device="cpu", broken=None, bias_type=None):
    """Their gate_ups and their downs. The `broken` one's weights are NaN."""

    def unbiased(expert, outputs, inputs):
        weight = torch.randn(outputs, inputs).to(device) * (torch.nan if expert == broken else inputs**-0.5)
        if kind == "dense":
            return kernels.dense_product(weight.to(dtype))
        return getattr(kernels, f"{kind}_product")(QUANTIZERS[kind](weight))

    def product(expert, outputs, inputs):
        bare = unbiased(expert, outputs, inputs)
        return kernels.with_bias(bare, torch.randn(outputs).to(device, bias_type)) if bias_type else bare

    shapes = (2 * INNER, WIDTH), (WIDTH, INNER)
    return [[product(expert, *shape) for expert in range(EXPERTS)] for shape in shapes]


@pytest.mark.parametrize(("rows", "experts", "chosen"), [(1, 128, 8), (9, 7, 2), (2, 3, 3)])
@pytest.mark.parametrize("renormalize", [True, False])
def test_route(subject, rows, experts, chosen, renormalize):
    logits = (subject.random(rows, experts) * 2).round()  # so that many are equal
    actual, expected = (
        one.route(logits, RoutingRule(chosen, renormalizes=renormalize))
        for one in (subject.kernels, REFERENCE)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("experts", "groups", "chosen_groups"), [(256, 8, 4), (15, 5, 2), (6, 1, 1)])
def test_route_by_corrected_sigmoids_in_groups(subject, experts, groups, chosen_groups):
    logits = (subject.random(3, experts).float() * 2).round()
    corrections, scales = subject.random(2, experts).float()
    logits[0] = -200  # whose sigmoids are all 0
    for own in (corrections - 3, None):  # then no preference is positive, or many are equal
        rule = RoutingRule(5, "sigmoid", True, groups, chosen_groups, own, scales)
        own_logits = logits if own is not None else logits.clamp(0, 1)
        torch.testing.assert_close(subject.kernels.route(own_logits, rule), REFERENCE.route(own_logits, rule))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [RoutingRule(2), RoutingRule(2, "sigmoid", groups=3)])
def test_a_broken_model_is_still_routed_to_experts_that_exist(subject, rule):
    logits = torch.tensor([[torch.nan], [-torch.inf], [torch.inf]], device=subject.device).repeat(1, 6)
    for experts in subject.kernels.route(logits, rule).experts.tolist():
        assert len(set(experts) & set(range(6))) == 2


def test_a_routers_logits_are_not_rounded(subject):
    # Both are exact in 16 bits, and their products' sums are not.
    x = subject.random(3, WIDTH).bfloat16().to(subject.activations)
    weight = torch.randn(5, WIDTH, device=subject.device).to(subject.dtype)
    logits = subject.kernels.wide_product(weight)(x)
    torch.testing.assert_close(logits, x.float() @ weight.float().T, atol=2e-4, rtol=0)


@pytest.mark.parametrize("is_gated", [False, True])
def test_add_gated(subject, is_gated):
    total, x = subject.random(2, 3, 1030)
    logits = subject.random(3, 1).float() if is_gated else None
    expected = REFERENCE.add_gated(total.clone(), x, logits)
    subject.kernels.add_gated(total, x, logits)
    subject.assert_close(total, expected)


@triton_types_in_turn
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_a_mixture_is_the_sum_of_the_chosen_experts_alone(subject, kind):
    experts = experts_of(subject.kernels, kind, subject.dtype, subject.device, broken=1)
    # Over the same products, which round their inputs in ways of their own.
    one_by_one, grouped = Kernels.mixture(subject.kernels, *experts), subject.kernels.mixture(*experts)
    for rows in (1, 29):
        x, logits = subject.random(rows, WIDTH), subject.random(rows, EXPERTS)
        logits[:, 1] = -torch.inf
        routing = REFERENCE.route(logits, RoutingRule(2, renormalizes=False))
        routing = Routing(*(part.contiguous() for part in routing))
        actual, expected = grouped(x, routing), one_by_one(x, routing)
        assert (actual.shape, actual.dtype) == (x.shape, x.dtype)
        assert (actual - expected).float().norm() < expected.float().norm() * TOLERANCES[x.dtype]


@triton_types_in_turn
@pytest.mark.parametrize(("kind", "activation"), [("int8", "gelu"), ("int4", CLAMPED), ("dense", CLAMPED)])
def test_experts_may_have_biases_and_other_activations(subject, kind, activation):
    experts = experts_of(subject.kernels, kind, subject.dtype, subject.device, bias_type=subject.activations)
    x, routing = subject.random(3, WIDTH), subject.kernels.route(subject.random(3, EXPERTS), RoutingRule(2))
    actual = subject.kernels.mixture(*experts, activation)(x, routing)
    expected = Kernels.mixture(subject.kernels, *experts, activation)(x, routing)
    # The gates differ in their last bits, which may tip an input of the second product as that rounds it.
    assert (actual - expected).float().norm() < expected.float().norm() * max(TOLERANCES[x.dtype], 5e-3)


def test_experts_of_different_kinds_are_mixed_one_by_one(native):
    gate_ups, downs = experts_of(native, "int8")
    x, routing = torch.randn(9, WIDTH), native.route(torch.randn(9, EXPERTS), RoutingRule(2))
    for odd in (experts_of(native, "int4")[1][0], lambda rows: downs[0](rows) + 1):
        experts = gate_ups, [odd, *downs[1:]]
        assert torch.equal(
            native.mixture(*experts)(x, routing), Kernels.mixture(native, *experts)(x, routing)
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_native_mixture_is_replayed_and_owes_nothing_to_the_batch(native, kind):
    mixture = native.mixture(*experts_of(native, kind, bias_type=torch.float32), CLAMPED)
    x, logits = torch.randn(601, WIDTH), torch.randn(601, EXPERTS)  # more than are grouped at once
    whole = mixture(x, native.route(logits, RoutingRule(3)))

    row, scores = x[:1].clone(), logits[:1].clone()
    result, replay = native.recorder()(lambda: mixture(row, native.route(scores, RoutingRule(3))))
    for at in range(0, len(x), 25):
        row[0], scores[0] = x[at], logits[at]
        replay()
        assert torch.equal(result[0], whole[at])


@pytest.mark.parametrize("expert", [-1, EXPERTS])
def test_a_native_mixture_refuses_an_expert_that_it_lacks(native, expert):
    routing = Routing(torch.tensor([[expert]], dtype=torch.int32), torch.ones(1, 1))
    with pytest.raises(IndexError, match="no such expert"):
        native.mixture(*experts_of(native, "int8"))(torch.randn(1, WIDTH), routing)
