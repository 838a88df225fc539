"""The ways in which a linear layer can be quantised, and the tensors that each has once it has been read."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

FLOAT_DTYPES = ("bfloat16", "float16", "float32", "float64")
STORED_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}
COMPRESSED_TENSORS = "compressed-tensors"
MADE_ON_LOADING = ("int8", "fp8", "int4")
FP8_BLOCK = 128  # inputs
MXFP4_GROUP = 32

ORDER = "input_order"  # the input that each column of a weight multiplies
INPUT_RANGE = (".input_scale", ".input_zero_point")  # the endings of static activations' tensors


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOAT_DTYPES


@dataclass(frozen=True)
class Scheme:
    """W8A8, with at most one scale for each row. Weights are always symmetric."""

    dtype: str  # "int8" or "fp8", for both operands
    per_channel: bool = True  # else the weight has one scale
    static: bool = False  # activations have one stored scale, instead of their own for each token
    symmetric: bool = True  # else activations have a zero point

    method: ClassVar[str] = COMPRESSED_TENSORS

    @property
    def calibrated(self) -> str | None:
        """What it has that float weights alone do not give."""
        return "static or per-tensor scales" if self.static or not self.per_channel else None

    def tensors(self, width: int, depth: int) -> dict[str, Tensor]:
        tensors = {
            "weight": Tensor((width, depth), (STORED_DTYPES[self.dtype],)),
            "weight_scale": Tensor((width, 1) if self.per_channel else (1,)),
        }
        if self.static:
            tensors["input_scale"] = Tensor((1,))
        if self.static and not self.symmetric:
            tensors["input_zero_point"] = Tensor((1,), ("int8",))
        return tensors


@dataclass(frozen=True)
class BlockFp8:
    """W8A8, with a scale for each block of inputs, in the weights and in each token."""

    method: str
    rows: int = 128  # that share a scale in the file. Each gets a copy, so that shards may cut a block.

    dtype: ClassVar[str] = "fp8"
    calibrated: ClassVar[None] = None

    def tensors(self, width: int, depth: int) -> dict[str, Tensor]:
        return {
            "weight": Tensor((width, depth), (STORED_DTYPES["fp8"],)),
            "weight_scale": Tensor((width, -(-depth // FP8_BLOCK))),
        }


@dataclass(frozen=True)
class Int4:
    """Weights of `(code - zero) * scale`, with two codes in a byte. Activations stay as they are."""

    method: str
    group: int | None  # inputs that share a scale, if not all
    symmetric: bool = True  # every zero point is then 8
    reordered: bool = False  # a group's inputs lie scattered, so the columns are sorted by group
    zeros_less_one: bool = False  # in the file, as in GPTQ's first format

    dtype: ClassVar[str] = "int4"

    @property
    def calibrated(self) -> str | None:
        if self.method != COMPRESSED_TENSORS:
            return f"{self.method.upper()}'s calibrated weights"
        return None if self.symmetric and not self.reordered else "zero points or reordered inputs"

    def group_of(self, depth: int) -> int:
        return min(self.group or depth, depth)

    def tensors(self, width: int, depth: int) -> dict[str, Tensor]:
        by_group = width, -(-depth // self.group_of(depth))
        tensors = {"weight": Tensor((width, depth // 2), ("uint8",)), "weight_scale": Tensor(by_group)}
        if not self.symmetric:
            tensors["weight_zero_point"] = Tensor(by_group, ("uint8",))
        if self.reordered:
            tensors[ORDER] = Tensor((depth,), ("int32",))
        return tensors


@dataclass(frozen=True)
class Mxfp4:
    """Weights in groups of four-bit floats that share a power of two. Activations stay as they are."""

    method: str = "mxfp4"

    dtype: ClassVar[str] = "mxfp4"
    calibrated: ClassVar[None] = None

    def tensors(self, width: int, depth: int) -> dict[str, Tensor]:
        return {
            "weight": Tensor((width, depth // 2), ("uint8",)),
            "weight_scale": Tensor((width, -(-depth // MXFP4_GROUP)), ("uint8",)),
        }


AnyScheme = Scheme | BlockFp8 | Int4 | Mxfp4


def names_of(scheme: AnyScheme) -> tuple[str, ...]:
    """What `quantization` may call it. vLLM has a second name for some methods, after its kernels."""
    return scheme.dtype, scheme.method, f"{scheme.method}_marlin"
