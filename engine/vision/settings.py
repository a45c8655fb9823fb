"""What the families' image processors have in common in their configs."""

from typing import Annotated, Any, Literal

import msgspec
from PIL.Image import Resampling

from saltgate.engine.vision.plan import Normalization

Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1)]

ActivationName = Literal["gelu_pytorch_tanh", "gelu", "silu"]
ACTIVATIONS: dict[ActivationName, Literal["gelu", "gelu_erf", "silu"]] = {
    "gelu_pytorch_tanh": "gelu",
    "gelu": "gelu_erf",
    "silu": "silu",
}

Positive = Annotated[float, msgspec.Meta(gt=0)]


class ProcessorConfig(msgspec.Struct, frozen=True, kw_only=True):
    """An image processor's config. A subclass adds its family's keys and defaults."""

    do_resize: Literal[True] = True
    do_rescale: bool = True
    do_normalize: bool = True
    resample: Resampling = Resampling.BICUBIC
    rescale_factor: Positive = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    @property
    def normalization(self) -> Normalization:
        scale = self.rescale_factor if self.do_rescale else 1
        if not self.do_normalize:
            return Normalization(scale, (0, 0, 0), (1, 1, 1))
        return Normalization(scale, self.image_mean, self.image_std)


class SiglipConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A `vision_config` for SigLIP's encoder, with the defaults of `transformers`."""

    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 12
    num_attention_heads: Count = 12
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Count = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    layer_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6

    @property
    def plan_fields(self) -> Json:
        """Its settings under the names that a `TowerPlan` has for them."""
        return {
            "hidden_size": self.hidden_size,
            "inner_size": self.intermediate_size,
            "layers": self.num_hidden_layers,
            "heads": self.num_attention_heads,
            "patch_size": self.patch_size,
            "norm_epsilon": self.layer_norm_eps,
            "activation": ACTIVATIONS[self.hidden_act],
        }
