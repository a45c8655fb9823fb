"""What config.json says of a checkpoint that was published quantized."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from engine.checkpoint import Checkpoint
from engine.errors import ModelError

_Size = Annotated[int, Meta(ge=1)]
_GroupSize = Annotated[int, Meta(ge=-1)]  # -1 is a whole row


class _Method(Struct, frozen=True, kw_only=True, tag_field="quant_method"):
    pass


class Gptq(_Method, frozen=True, tag="gptq"):
    bits: Literal[2, 4, 8]
    group_size: _GroupSize = 128
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    is_marlin_format: bool = False


class Awq(_Method, frozen=True, tag="awq"):
    bits: Literal[4] = 4
    group_size: _GroupSize = 128
    version: Literal["gemm", "GEMM"] = "gemm"


class Fp8(_Method, frozen=True, tag="fp8"):
    weight_block_size: tuple[_Size, _Size] | None = None


class _FbgemmFp8(Fp8, frozen=True, tag="fbgemm_fp8"):
    pass


class CompressedWeights(Struct, frozen=True):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    group_size: _GroupSize | None = None
    block_structure: tuple[_Size, _Size] | None = None


class _ConfigGroup(Struct, frozen=True):
    weights: CompressedWeights


class _Sparsity(Struct, frozen=True):
    format: Literal["dense"] = "dense"


class Compressed(_Method, frozen=True, tag="compressed-tensors"):
    format: Literal["pack-quantized", "float-quantized", "int-quantized", "naive-quantized"]
    config_groups: Annotated[dict[str, _ConfigGroup], Meta(min_length=1, max_length=1)]
    sparsity_config: _Sparsity | None = None
    transform_config: Annotated[dict[str, Any], Meta(max_length=0)] | None = None

    @property
    def weights(self) -> CompressedWeights:
        return next(iter(self.config_groups.values())).weights


Scheme = Gptq | Awq | Fp8 | Compressed


def read_scheme(checkpoint: Checkpoint) -> Scheme | None:
    if (given := checkpoint.read_json("config.json").get("quantization_config")) is None:
        return None
    try:
        scheme: Scheme = msgspec.convert(given, Scheme | _FbgemmFp8)
        if isinstance(scheme, Gptq) and scheme.is_marlin_format:
            raise msgspec.ValidationError("its weights are in Marlin's layout")
    except msgspec.ValidationError as error:
        raise ModelError(
            f"the quantization_config in {checkpoint.folder / 'config.json'} is not supported: {error}. "
            "Saltgate reads GPTQ, AWQ and FP8 checkpoints, and quantizes any other model's original itself"
        ) from error
    return scheme


def own_format(scheme: Scheme) -> Literal["int4", "fp8", "int8"]:
    """Ours that holds its weights exactly, or else int8, which loses least."""
    match scheme:
        case Gptq(bits=bits, group_size=group) | Awq(bits=bits, group_size=group):
            return "int4" if bits <= 4 and max(group, 0) % 32 == 0 else "int8"
        case Compressed(format="pack-quantized", weights=weights):
            return "int4" if weights.num_bits == 4 and max(weights.group_size or 0, 0) % 32 == 0 else "int8"
        case Compressed(weights=CompressedWeights(type="float", group_size=None, block_structure=None)):
            return "fp8"
        case Fp8(weight_block_size=None):
            return "fp8"
    return "int8"
