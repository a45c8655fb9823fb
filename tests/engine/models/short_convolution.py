"""A kind of layer that the engine does not have, and a family with it. This file is all that they need."""

from dataclasses import dataclass, replace

from saltgate.engine.models.config import Count, DecoderConfig
from saltgate.engine.models.layers.base import Mixer, StateSpec
from saltgate.engine.models.layers.layer import Layer
from saltgate.engine.models.layers.mlp import Mlp


@dataclass(frozen=True)
class ShortConvolution(Mixer):
    """A causal convolution of each channel, between two projections."""

    channels: int
    taps: int

    @property
    def cache(self):
        return StateSpec(((self.taps - 1, self.channels),))

    def weight_count(self, hidden_size):
        return 2 * hidden_size * self.channels

    def why_not_split(self, ranks):
        return f"its {self.channels} channels do not divide by that" if self.channels % ranks else None

    def sharded(self, shard):
        return replace(self, channels=shard.head_count(self.channels))

    def build(self, builder, layer, norm):
        name, hidden, weights = f"{layer}.self_attn", builder.hidden_size, builder.weights
        own = builder.shard.heads(self.channels)
        rows, columns = builder.rows(own), builder.columns(own)
        project = builder.after_norm(norm, weights.linear({f"{name}.in_proj": self.channels}, hidden, rows))
        taps = rows.of(weights.floats(f"{name}.conv.weight", self.channels, 1, self.taps))[
            :, 0
        ].T.contiguous()
        output = weights.linear({f"{name}.out_proj": hidden}, self.channels, columns)

        def forward(residual, update, state, batch):
            return output(builder.kernels.convolve(project(residual, update), taps, *state, batch))

        return forward


class ConvolvingLlama(DecoderConfig, frozen=True, kw_only=True):
    conv_channels: Count
    conv_taps: Count

    def layer(self, index):
        mixer = self.attention(index) if index % 2 else ShortConvolution(self.conv_channels, self.conv_taps)
        return Layer(mixer, Mlp(self.intermediate_size))
