"""SigLIP's encoder: a pre-norm vision transformer over a square tile, with learned positions."""

from torch import Tensor

from saltgate.engine.kernels.layout import PackedBatch
from saltgate.engine.vision.plan import TowerPlan
from saltgate.engine.vision.towers.base import Encoding, TowerBuilder, patches_of


class Siglip:
    def __init__(self, plan: TowerPlan, builder: TowerBuilder, name: str, image_size: int) -> None:
        self._plan = plan
        hidden, size, embeddings = plan.hidden_size, plan.patch_size, f"{name}.embeddings"
        convolution = builder.floats(f"{embeddings}.patch_embedding.weight", hidden, 3, size, size)
        self._embed = builder.exact_product(convolution.flatten(1))
        patches = (image_size // size) ** 2
        self._positions = builder.floats(f"{embeddings}.position_embedding.weight", patches, hidden)
        self._positions += builder.floats(f"{embeddings}.patch_embedding.bias", hidden)
        self._batch = PackedBatch.of([patches], builder.placement.device)
        self._layers = [_Layer(plan, builder, f"{name}.encoder.layers.{at}") for at in range(plan.layers)]
        self._norm = builder.layer_norm(f"{name}.post_layernorm", hidden, plan.norm_epsilon)

    def encode(self, pixels: Tensor) -> Encoding:
        """Returns each patch's final state, in reading order."""
        residual, update = self._embed(patches_of(pixels, self._plan)) + self._positions, None
        for layer in self._layers:
            if update is not None:
                yield
            update = layer.forward(residual, update, self._batch)
        return self._norm(residual, update)


class _Layer:
    def __init__(self, plan: TowerPlan, builder: TowerBuilder, name: str) -> None:
        hidden, inner, linear = plan.hidden_size, plan.inner_size, builder.weights.linear
        self._kernels = builder.placement.kernels
        self._heads, self._scale = plan.heads, (hidden // plan.heads) ** -0.5
        self._first_norm = builder.layer_norm(f"{name}.layer_norm1", hidden, plan.norm_epsilon)
        self._qkv = linear({f"{name}.self_attn.{one}_proj": hidden for one in "qkv"}, hidden, bias=True)
        self._output = linear({f"{name}.self_attn.out_proj": hidden}, hidden, bias=True)
        self._second_norm = builder.layer_norm(f"{name}.layer_norm2", hidden, plan.norm_epsilon)
        up = linear({f"{name}.mlp.fc1": inner}, hidden, bias=True)
        down = linear({f"{name}.mlp.fc2": hidden}, inner, bias=True)
        self._mlp = self._kernels.mlp(up, plan.activation, down)

    def forward(self, residual: Tensor, update: Tensor | None, batch: PackedBatch) -> Tensor:
        qkv = self._qkv(self._first_norm(residual, update))
        attended = self._kernels.packed_attention(qkv, batch, self._heads, self._heads, self._scale)
        return self._mlp(self._second_norm(residual, self._output(attended)))
