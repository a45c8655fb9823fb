"""Every implementation of the operations with a running state, against the torch reference."""

import pytest
import torch

from harness.batches import state_batch_of
from tests.support.kernels import REFERENCE

CPU = torch.device("cpu")
SLOTS = 7
# Each sequence's source, and its tokens' targets.
STEPS = [
    [(-1, [-1, -1, -1, 0, -1, 1]), (-1, [2])],  # new prompts, one with a snapshot on the way
    [(1, [1]), (0, [-1, 3]), (2, [2, 4, 5]), (0, [-1])],  # in place, from a snapshot, and with drafts
    [(4, [4]), (3, [1]), (5, [5])],  # decodes alone
]


def check_steps(subject, name, inputs_for, state_shape):
    states = torch.full((SLOTS, *state_shape), torch.nan, device=subject.device)  # so that a wrong slot shows
    expected_states = states.clone()
    for chunks in STEPS:
        batch = state_batch_of(chunks, subject.device)
        inputs = inputs_for(len(batch.targets))
        expected = getattr(REFERENCE, name)(*inputs, expected_states, batch)
        subject.assert_close(getattr(subject.kernels, name)(*inputs, states, batch), expected)
        subject.assert_close(states, expected_states, torch.float32)


def decays_of(heads):
    return torch.stack([-torch.rand(heads) * 2, torch.randn(heads)])


@pytest.mark.parametrize(("taps", "channels"), [(4, 531), (2, 16)])
def test_convolve(subject, taps, channels):
    weights = torch.randn(taps, channels).to(subject.device)
    check_steps(
        subject, "convolve", lambda tokens: (subject.random(tokens, channels), weights), (taps - 1, channels)
    )


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize(("key_heads", "heads", "key_size", "value_size"), [(2, 4, 16, 32), (1, 1, 21, 59)])
def test_delta_rule(subject, key_heads, heads, key_size, value_size):
    decays = decays_of(heads).to(subject.device)

    def inputs_for(tokens):
        qkv = subject.random(tokens, 2 * key_heads * key_size + heads * value_size)
        rates = subject.random(tokens, 2 * heads)
        qkv[1, : 2 * key_heads * key_size] = 0
        rates[2, 0], rates[2, -1] = -200, 200
        return qkv, rates, decays

    check_steps(subject, "delta_rule", inputs_for, (heads, key_size, value_size))


def test_native_states_are_replayed_and_owe_nothing_to_the_chunks(native):
    tokens, heads, key_size, value_size = 12, 2, 21, 59
    channels = 2 * key_size + heads * value_size
    x, rates = torch.randn(tokens, channels), torch.randn(tokens, 2 * heads)
    taps, decays = torch.randn(4, channels), decays_of(heads)
    history, states = torch.zeros(4, 3, channels), torch.zeros(4, heads, key_size, value_size)

    def layer(x, rates, batch):
        return native.delta_rule(native.convolve(x, taps, history, batch), rates, decays, states, batch)

    whole = layer(x, rates, state_batch_of([(-1, [-1] * (tokens - 1) + [3])], CPU))
    row, rate, batch = x[:1].clone(), rates[:1].clone(), state_batch_of([(-1, [0])], CPU)
    result, replay = native.recorder()(lambda: layer(row, rate, batch))
    for at in range(1, tokens):
        row[0], rate[0] = x[at], rates[at]
        batch.sources[0], batch.targets[0] = (at - 1) // 4, at // 4
        replay()
        assert torch.equal(result[0], whole[at])
    assert torch.equal(history[2], history[3])
    assert torch.equal(states[2], states[3])
