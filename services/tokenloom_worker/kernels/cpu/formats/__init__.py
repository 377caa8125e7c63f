"""How the CPU packs and multiplies each WeightFormat: a class for each, and a line here."""

from tokenloom_worker.kernels.cpu.formats.base import CpuFormat
from tokenloom_worker.kernels.cpu.formats.coded import k_quants, one_scale
from tokenloom_worker.kernels.cpu.formats.floats import BFloat16, Float16, Float32
from tokenloom_worker.kernels.cpu.formats.int8 import Int8
from tokenloom_worker.kernels.formats import WeightFormat

FORMATS: dict[WeightFormat, CpuFormat] = {
    WeightFormat.FLOAT32: Float32(),
    WeightFormat.BFLOAT16: BFloat16(),
    WeightFormat.FLOAT16: Float16(),
    WeightFormat.INT8: Int8(),
    WeightFormat.INT4: one_scale.Int4(),
    WeightFormat.Q8_0: one_scale.Q8_0(),
    WeightFormat.Q4_0: one_scale.Q4_0(),
    WeightFormat.Q4_K: k_quants.Q4_K(),
    WeightFormat.Q5_K: k_quants.Q5_K(),
    WeightFormat.Q6_K: k_quants.Q6_K(),
    WeightFormat.MXFP4: one_scale.Mxfp4(),
    WeightFormat.W4_G32: one_scale.ZeroPoints(32),
    WeightFormat.W4_G128: one_scale.ZeroPoints(128),
}

# How kernels are told a format: by a tuple whose length is the format's number. Numba makes the
# length part of the type, so a kernel is compiled for just the formats that a model has.
Tag = tuple[int, ...]


def tag_of(weight_format: WeightFormat) -> Tag:
    return (0,) * (1 + list(FORMATS).index(weight_format))


def format_numbered(number: int) -> CpuFormat:
    return list(FORMATS.values())[number - 1]
