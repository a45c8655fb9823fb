"""What its config files say of a checkpoint that was published quantized."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from saltgate.engine.checkpoints.checkpoint import MODELOPT_FILE, OLD_QUANTIZATION_FILES, Checkpoint
from saltgate.engine.devices.quantization import OwnFormat
from saltgate.engine.errors import ModelError
from saltgate.engine.formats.sizes import LEAST_GROUP, MXFP4_GROUP, WIDEST_FP8_GROUP, PublishedFormat

_Size = Annotated[int, Meta(ge=1, lt=2**31)]
_GroupSize = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 is a whole row
_GptqFormat = Literal["gptq", "gptq_v2"]

_OLD_NAMES = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_IN_ANY_CASE = ("quant_method", "format", "checkpoint_format", "version")


class Layout(NamedTuple):
    """How a layer may be quantized. Where a checkpoint has several, a layer's shapes tell which it has."""

    bits: int
    rows: int  # that share a scale
    columns: int | None  # that share a scale, unless all do


_MXFP4_LAYOUT = Layout(4, 1, MXFP4_GROUP)
_MODELOPT_LAYOUTS = {
    "FP8": Layout(8, 1, None),
    "FP8_PER_CHANNEL_PER_TOKEN": Layout(8, 1, None),
    "FP8_PB_WO": Layout(8, 128, 128),
}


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
    scale_fmt: str | None = None  # with "ue8m0", scales are powers of two, which may be stored as exponents

    @property
    def layouts(self) -> list[Layout]:
        return [Layout(8, *(self.weight_block_size or (1, None)))]


class _FbgemmFp8(Fp8, frozen=True, tag="fbgemm_fp8"):
    pass


class ModelOpt(_Method, frozen=True, tag="modelopt"):
    """NVIDIA's Model Optimizer. Without a `quant_algo`, it has quantized only the KV cache."""

    quant_algo: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quant_algo and self.quant_algo not in _MODELOPT_LAYOUTS:
            raise ValueError(
                f"its `quant_algo` is {self.quant_algo}, not one of {', '.join(_MODELOPT_LAYOUTS)}"
            )

    @property
    def layouts(self) -> list[Layout]:
        return [_MODELOPT_LAYOUTS[self.quant_algo]] if self.quant_algo else []


class Mxfp4(_Method, frozen=True, tag="mxfp4"):
    """gpt-oss's method, which quantizes only the experts."""

    @property
    def layouts(self) -> list[Layout]:
        return [_MXFP4_LAYOUT]


class _CompressedWeights(Struct, frozen=True):
    num_bits: Literal[2, 4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    group_size: _GroupSize | None = None
    block_structure: tuple[_Size, _Size] | None = None

    def __post_init__(self) -> None:
        if self.type == "float" and self.num_bits != 8 and self.layout != _MXFP4_LAYOUT:
            name = "NVFP4" if self.layout == (4, 1, 16) else "not MXFP4"
            raise ValueError(f"its weights are floats of {self.num_bits} bits that are {name}")
        if self.type == "float" and not self.symmetric:
            raise ValueError("its weights are floats that are not `symmetric`")

    @property
    def layout(self) -> Layout:
        if self.block_structure:
            return Layout(self.num_bits, *self.block_structure)
        return _in_groups(self.num_bits, self.group_size)


_CompressedFormat = Literal[
    "dense",
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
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
        if self.is_mxfp4 and any(one.type == "int" for one in self.weights):
            raise ValueError("its weights are a mix of MXFP4 and integers")

    @property
    def is_mxfp4(self) -> bool:
        return any((one.type, one.num_bits) == ("float", 4) for one in self.weights)

    @property
    def weights(self) -> list[_CompressedWeights]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    @property
    def layouts(self) -> list[Layout]:
        return [one.layout for one in self.weights]


Scheme = Gptq | Awq | Fp8 | ModelOpt | Mxfp4 | Compressed


def read_scheme(checkpoint: Checkpoint) -> Scheme | None:
    file, given = next((one for one in _declarations(checkpoint) if one[1]), ("", None))
    if not given:
        return None
    try:
        scheme: Scheme = msgspec.convert(_in_current_spelling(given), Scheme | _FbgemmFp8, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"the quantization in {checkpoint.folder / file} is not supported: {error}. Saltgate reads GPTQ, "
            "AWQ, FP8, MXFP4 and compressed-tensors checkpoints, and quantizes any other model's original "
            "itself"
        ) from error
    if not scheme.layouts or (isinstance(scheme, Compressed) and scheme.format == "dense"):
        return None  # its weights were saved as they were
    return scheme


def _declarations(checkpoint: Checkpoint) -> Iterator[tuple[str, object]]:
    """Each place where a quantization may be declared, in order of precedence, with the file's name."""
    config = checkpoint.read_json("config.json")
    for part in (config, config.get("text_config")):
        if isinstance(part, dict):
            yield "config.json", part.get("quantization_config") or part.get("compression_config")
    for older in OLD_QUANTIZATION_FILES:
        yield older, checkpoint.read_json(older)
    nvidias = checkpoint.read_json(MODELOPT_FILE)
    yield MODELOPT_FILE, nvidias.get("quantization", nvidias)


def _in_current_spelling(given: object) -> object:
    if not isinstance(given, dict):
        return given
    current = {
        _OLD_NAMES.get(name, name): value.lower() if name in _IN_ANY_CASE and type(value) is str else value
        for name, value in given.items()
        if value is not None
    }
    # ModelOpt and early writers do not name their method.
    if "quant_algo" in given:
        current.setdefault("quant_method", "modelopt")
    elif "zero_point" in current:
        current.setdefault("quant_method", "awq")
    elif current.keys() & {"desc_act", "damp_percent", "sym"}:
        current.setdefault("quant_method", "gptq")
    return current


def own_format(scheme: Scheme) -> OwnFormat:
    """Our format that holds a scheme's weights exactly, or else int8, which loses least."""
    layouts = set(scheme.layouts)
    if len(layouts) > 1:
        return "int8"
    bits, rows, columns = layouts.pop()
    is_float = isinstance(scheme, Fp8 | ModelOpt | Mxfp4) or (
        isinstance(scheme, Compressed) and all(one.type == "float" for one in scheme.weights)
    )
    if not is_float:
        return "int4" if bits <= 4 and rows == 1 and (columns or 0) % LEAST_GROUP == 0 else "int8"
    if bits == 4:
        return PublishedFormat(
            "mxfp4", 1 / 2 + 1 / MXFP4_GROUP, is_for_experts_only=isinstance(scheme, Mxfp4)
        )
    if columns is None:
        return "fp8"
    group = math.gcd(columns, WIDEST_FP8_GROUP)
    return PublishedFormat("block-fp8", 1 + 4 / group) if group >= LEAST_GROUP else "int8"
