"""What config.json says of a checkpoint that was published quantized."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from saltgate.engine.checkpoints.checkpoint import OLD_QUANTIZATION_FILES, Checkpoint
from saltgate.engine.errors import ModelError

_Size = Annotated[int, Meta(ge=1, lt=2**31)]
_GroupSize = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 is a whole row
_GptqFormat = Literal["gptq", "gptq_v2"]
_OwnFormat = Literal["int4", "fp8", "int8"]

_OLD_NAMES = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_IN_ANY_CASE = ("quant_method", "format", "checkpoint_format", "version")


class Layout(NamedTuple):
    """How a layer may be quantized. Where a checkpoint has several, a layer's shapes tell which it has."""

    bits: int
    rows: int  # that share a scale
    columns: int | None  # that share a scale, unless all do


def _in_groups(bits: int, size: int | None) -> Layout:
    return Layout(bits, 1, size if size and size > 0 else None)


class _Method(Struct, frozen=True, kw_only=True, tag_field="quant_method"):
    rotation: str | None = None

    def __post_init__(self) -> None:
        if self.rotation:
            raise ValueError("its `rotation` needs a transform of the activations")


class _Override(Struct, frozen=True):
    bits: Literal[2, 4, 8] | None = None
    group_size: _GroupSize | None = None


class _Packed(_Method, frozen=True):
    bits: Literal[2, 4, 8]
    group_size: _GroupSize = 128
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, _Override | bool] = {}  # by patterns of layers' names

    @property
    def layouts(self) -> list[Layout]:
        overrides = [_Override(), *(one for one in self.dynamic.values() if isinstance(one, _Override))]
        return [_in_groups(one.bits or self.bits, one.group_size or self.group_size) for one in overrides]


class Gptq(_Packed, frozen=True, tag="gptq"):
    sym: bool = True
    format: _GptqFormat = "gptq"
    checkpoint_format: _GptqFormat | None = None  # the older name, which other readers prefer
    is_marlin_format: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_marlin_format:
            raise ValueError("its weights are in Marlin's layout")

    @property
    def is_first_version(self) -> bool:
        return (self.checkpoint_format or self.format) == "gptq"


class Awq(_Packed, frozen=True, kw_only=True, tag="awq"):
    bits: Literal[4] = 4
    # Three names for one setting.
    version: Literal["gemm"] = "gemm"
    format: Literal["gemm"] = "gemm"
    checkpoint_format: Literal["gemm"] = "gemm"
    backend: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backend == "llm-awq":
            raise ValueError("its weights are in llm-awq's layout")


class Fp8(_Method, frozen=True, tag="fp8"):
    weight_block_size: tuple[_Size, _Size] | None = None
    weight_scale_semantics: Literal["inverse"] | None = None  # GPTQModel's scales divide; others' multiply

    @property
    def layouts(self) -> list[Layout]:
        return [Layout(8, *(self.weight_block_size or (1, None)))]


class _FbgemmFp8(Fp8, frozen=True, tag="fbgemm_fp8"):
    pass


class _CompressedWeights(Struct, frozen=True):
    num_bits: Literal[2, 4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    group_size: _GroupSize | None = None
    block_structure: tuple[_Size, _Size] | None = None

    def __post_init__(self) -> None:
        if self.type == "float" and self.num_bits != 8:
            raise ValueError(f"its weights are floats of {self.num_bits} bits")
        if self.type == "float" and not self.symmetric:
            raise ValueError("its weights are floats that are not `symmetric`")

    @property
    def layout(self) -> Layout:
        if self.block_structure:
            return Layout(self.num_bits, *self.block_structure)
        return _in_groups(self.num_bits, self.group_size)


_CompressedFormat = Literal[
    "dense", "pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision"
]


class _ConfigGroup(Struct, frozen=True):
    weights: _CompressedWeights | None = None  # a group may quantize activations alone
    format: _CompressedFormat | None = None


class _Sparsity(Struct, frozen=True):
    format: Literal["dense"] = "dense"


class Compressed(_Method, frozen=True, tag="compressed-tensors"):
    format: _CompressedFormat | None = None
    config_groups: dict[str, _ConfigGroup] = {}
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.transform_config:
            raise ValueError("its `transform_config` may need a transform of the activations")

    @property
    def weights(self) -> list[_CompressedWeights]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    @property
    def layouts(self) -> list[Layout]:
        return [one.layout for one in self.weights]


Scheme = Gptq | Awq | Fp8 | Compressed


def read_scheme(checkpoint: Checkpoint) -> Scheme | None:
    config, file = checkpoint.read_json("config.json"), "config.json"
    given = config.get("quantization_config") or config.get("compression_config")
    for older in OLD_QUANTIZATION_FILES:
        if not given:
            given, file = checkpoint.read_json(older), older
    if not given:
        return None
    try:
        scheme: Scheme = msgspec.convert(_in_current_spelling(given), Scheme | _FbgemmFp8, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"the quantization in {checkpoint.folder / file} is not supported: {error}. Saltgate reads GPTQ, "
            "AWQ, FP8 and compressed-tensors checkpoints, and quantizes any other model's original itself"
        ) from error
    if isinstance(scheme, Compressed) and (scheme.format == "dense" or not scheme.weights):
        return None  # its weights were saved as they were
    return scheme


def _in_current_spelling(given: object) -> object:
    if not isinstance(given, dict):
        return given
    current = {
        _OLD_NAMES.get(name, name): value.lower() if name in _IN_ANY_CASE and type(value) is str else value
        for name, value in given.items()
        if value is not None
    }
    # Early writers did not name their method.
    if "zero_point" in current:
        current.setdefault("quant_method", "awq")
    elif current.keys() & {"desc_act", "damp_percent", "sym"}:
        current.setdefault("quant_method", "gptq")
    return current


def own_format(scheme: Scheme) -> _OwnFormat:
    """Our format that holds a scheme's weights exactly, or else int8, which loses least."""
    layouts = set(scheme.layouts)
    if len(layouts) > 1:
        return "int8"
    bits, rows, columns = layouts.pop()
    if bits <= 4:
        return "int4" if rows == 1 and (columns or 0) % 32 == 0 else "int8"
    is_float = isinstance(scheme, Fp8) or (
        isinstance(scheme, Compressed) and all(one.type == "float" for one in scheme.weights)
    )
    return "fp8" if is_float and (rows, columns) == (1, None) else "int8"
