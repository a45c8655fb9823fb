"""Qwen's towers: transformers over a grid of any shape, whose squares of patches are merged into tokens."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.kernels.layout import PackedBatch
from saltgate.engine.kernels.reference.kernels import NormedProduct, Product
from saltgate.engine.vision.families.qwen import Qwen3TowerPlan, Qwen25TowerPlan, QwenTowerPlan
from saltgate.engine.vision.towers.base import Encoding, Tower, TowerBuilder, patches_of

_ROOTS = dict.fromkeys(["visual", "model.visual"], "patch_embed.proj.weight")


class Qwen3Tower(Tower):
    """Qwen3-VL's, and without deepstack Qwen3.5's."""

    roots: ClassVar = _ROOTS

    def __init__(self, plan: Qwen3TowerPlan, builder: TowerBuilder, root: str) -> None:
        hidden, side, linear = plan.hidden_size, plan.position_side, builder.weights.linear

        def norm(name: str, size: int = hidden) -> NormedProduct:
            return builder.layer_norm(name, size, plan.norm_epsilon)

        def mlp(name: str) -> Product:
            up = linear({f"{name}.linear_fc1": plan.inner_size}, hidden, bias=True)
            down = linear({f"{name}.linear_fc2": hidden}, plan.inner_size, bias=True)
            return builder.placement.kernels.mlp(up, plan.activation, down)

        def merger(name: str) -> Product:
            size = plan.output_size // (1 + len(plan.deepstack))
            return _merger(plan, builder, f"{name}.linear_fc1", f"{name}.linear_fc2", size)

        self._plan = plan
        self._embed = _patch_embedding(plan, builder, root)
        positions = builder.weights.floats(f"{root}.pos_embed.weight", side**2, hidden)
        positions += builder.weights.floats(f"{root}.patch_embed.proj.bias", hidden)
        self._positions = positions.T.view(1, hidden, side, side)
        self._blocks = [_Block(plan, builder, f"{root}.blocks.{at}", norm, mlp) for at in range(plan.layers)]
        names = {layer: f"{root}.deepstack_merger_list.{at}" for at, layer in enumerate(plan.deepstack)}
        self._deepstack = {
            layer: (norm(f"{name}.norm", plan.joined_size), merger(name)) for layer, name in names.items()
        }
        self._norm, self._merge = norm(f"{root}.merger.norm"), merger(f"{root}.merger")

    def encode(self, pixels: Tensor) -> Encoding:
        plan, grid = self._plan, _Grid(self._plan, pixels)
        residual, update = self._embed(patches_of(pixels, plan)[grid.order]), None
        residual += self._stretched_positions(grid)
        deepstack = []
        for layer, block in enumerate(self._blocks):
            if layer:
                yield
            update = block.forward(residual, update, grid.rotations, grid.whole)
            if layer in self._deepstack:
                norm, merge = self._deepstack[layer]
                deepstack.append(merge(norm((residual + update).view(-1, plan.joined_size), None)))
        embeddings = self._merge(self._norm(residual, update).view(-1, plan.joined_size))
        return torch.cat([embeddings, *deepstack], dim=1)

    def _stretched_positions(self, grid: "_Grid") -> Tensor:
        stretched = functional.interpolate(self._positions, grid.shape, mode="bilinear", align_corners=True)
        return stretched[0].flatten(1).T[grid.order]


class Qwen25Tower(Tower):
    roots: ClassVar = _ROOTS

    def __init__(self, plan: Qwen25TowerPlan, builder: TowerBuilder, root: str) -> None:
        hidden, inner = plan.hidden_size, plan.inner_size
        kernels, linear = builder.placement.kernels, builder.weights.linear

        def norm(name: str) -> NormedProduct:
            weight = builder.weights.floats(f"{name}.weight", hidden)
            return lambda residual, update: kernels.add_rms_norm(residual, update, weight, plan.norm_epsilon)

        def mlp(name: str) -> Product:
            gate_up = linear({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, bias=True)
            down = kernels.after_gate(
                linear({f"{name}.down_proj": hidden}, inner, bias=True), plan.activation
            )
            return lambda x: down(gate_up(x))

        self._plan = plan
        self._embed = _patch_embedding(plan, builder, root)
        self._blocks = [_Block(plan, builder, f"{root}.blocks.{at}", norm, mlp) for at in range(plan.layers)]
        self._norm = norm(f"{root}.merger.ln_q")
        self._merge = _merger(plan, builder, f"{root}.merger.mlp.0", f"{root}.merger.mlp.2", plan.output_size)

    def encode(self, pixels: Tensor) -> Encoding:
        plan, grid = self._plan, _Grid(self._plan, pixels, self._plan.window)
        residual, update = self._embed(patches_of(pixels, plan)[grid.order]), None
        for layer, block in enumerate(self._blocks):
            if layer:
                yield
            batch = grid.whole if layer in plan.full_layers else grid.windows
            update = block.forward(residual, update, grid.rotations, batch)
        return self._merge(self._norm(residual, update).view(-1, plan.joined_size))[grid.tokens.argsort()]


class _Grid:
    """The order in which a tower keeps a tile's patches: window by window, and in those token by token.

    `tokens` and `order` have the tokens' and the patches' places in reading order.
    """

    def __init__(self, plan: QwenTowerPlan, pixels: Tensor, window: int | None = None) -> None:
        merged, device = plan.merged, pixels.device
        self.shape = height, width = pixels.shape[1] // plan.patch_size, pixels.shape[2] // plan.patch_size
        rows, columns, side = height // merged, width // merged, window or max(self.shape)
        tokens = torch.arange(rows * columns).view(rows, columns)
        windows = [one.flatten() for band in torch.split(tokens, side) for one in torch.split(band, side, 1)]
        self.tokens = torch.cat(windows).to(device)
        patches = torch.arange(height * width, device=device).view(rows, merged, columns, merged)
        self.order = patches.transpose(1, 2).reshape(rows * columns, -1)[self.tokens].flatten()
        self.whole = PackedBatch.of([height * width], device)
        self.windows = PackedBatch.of([len(one) * merged**2 for one in windows], device)
        # Half of a head's pairs of channels turn with the row, and half with the column.
        pairs = plan.hidden_size // plan.heads // 4
        frequencies = 1.0 / plan.rope_theta ** (torch.arange(pairs, device=device) / pairs)
        angles = torch.cat(
            [one[:, None] * frequencies for one in (self.order // width, self.order % width)], 1
        )
        self.rotations = torch.cat([angles.cos(), angles.sin()], dim=1)


class _Block:
    def __init__(
        self,
        plan: QwenTowerPlan,
        builder: TowerBuilder,
        name: str,
        norm: Callable[[str], NormedProduct],
        mlp: Callable[[str], Product],
    ) -> None:
        hidden, linear = plan.hidden_size, builder.weights.linear
        self._kernels = builder.placement.kernels
        self._heads, self._head_size = plan.heads, hidden // plan.heads
        self._first_norm, self._second_norm = norm(f"{name}.norm1"), norm(f"{name}.norm2")
        self._qkv = linear({f"{name}.attn.qkv": 3 * hidden}, hidden, bias=True)
        self._output = linear({f"{name}.attn.proj": hidden}, hidden, bias=True)
        self._mlp = mlp(f"{name}.mlp")

    def forward(
        self, residual: Tensor, update: Tensor | None, rotations: Tensor, batch: PackedBatch
    ) -> Tensor:
        kernels, heads, size = self._kernels, self._heads, self._head_size
        qkv = kernels.rope_heads(self._qkv(self._first_norm(residual, update)), rotations, 2 * heads, size)
        attended = kernels.packed_attention(qkv, batch, heads, heads, size**-0.5)
        return self._mlp(self._second_norm(residual, self._output(attended)))


def _patch_embedding(plan: QwenTowerPlan, builder: TowerBuilder, root: str) -> Product:
    """The convolution, without its bias. An image's frames are equal, so their weights are added up."""
    shape = plan.hidden_size, 3, plan.frames, plan.patch_size, plan.patch_size
    summed = builder.weights.floats(f"{root}.patch_embed.proj.weight", *shape).sum(2)
    return builder.exact_product(summed.flatten(1).to(builder.placement.activation_dtype))


def _merger(plan: QwenTowerPlan, builder: TowerBuilder, first: str, second: str, outputs: int) -> Product:
    joined, linear = plan.joined_size, builder.weights.linear
    up, down = linear({first: joined}, joined, bias=True), linear({second: outputs}, joined, bias=True)
    return builder.placement.kernels.mlp(up, "gelu_erf", down)
