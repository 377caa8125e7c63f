"""How a checkpoint is quantised, whether transformers can load that, and at what size."""

import copy
import importlib.util
import logging
from typing import Any

import torch
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from tokenloom_service.findings import SETUP, Fault
from tokenloom_worker.checkpoint.faults import blaming, one_line
from tokenloom_worker.checkpoint.quant import four_bit

log = logging.getLogger(__name__)

_PACKAGES = {
    "awq": ("gptqmodel",),
    "bitsandbytes": ("bitsandbytes",),
    "compressed-tensors": ("compressed-tensors",),
    "gptq": ("gptqmodel", "optimum"),
}
_MLX = "MLX"
_UNNAMED = "a method that config.json does not name"
_KEPT_ONLY_WITH_KERNELS = ("fp8", "mxfp4", "mxfp8")


def method_of(config: Any) -> str | None:
    """None for a checkpoint that is not quantised."""
    fields, mlx = _fields(config), getattr(config, "quantization", None)
    if method := fields.get("quant_method"):
        return str(getattr(method, "value", method))
    if fields.keys() & {"load_in_4bit", "load_in_8bit"}:  # early releases wrote no quant_method
        return "bitsandbytes"
    # MLX writes `quantization`, and newer releases copy that to quantization_config. Early GPTQ
    # wrote no quant_method either.
    for stored in (mlx, fields):
        if isinstance(stored, dict) and {"bits", "group_size"} <= stored.keys():
            return _UNNAMED if "desc_act" in stored else _MLX
    return _UNNAMED if fields else None


def packing_of(config: Any) -> four_bit.Packing | None:
    with blaming("weights", "the quantization_config in config.json"):
        return four_bit.packing_of(method_of(config), _fields(config))


def reorders_inputs(config: Any) -> bool:
    return four_bit.reorders_inputs(_fields(config))


def has_kernels(config: Any) -> bool:
    """Whether our CPU kernels take the checkpoint's quantised weights as they are."""
    return method_of(config) == "mxfp4" or bool(packing_of(config))


def lacked_packages(config: Any) -> list[str]:
    """The packages that transformers needs for this method, and that are not installed."""
    needed = _PACKAGES.get(method_of(config) or "", ())
    return [name for name in needed if not importlib.util.find_spec(name.replace("-", "_"))]


def check_loadable(config: Any) -> None:
    """Raises a Fault unless transformers can load this quantisation."""
    method = method_of(config)
    if method and method not in {*AUTO_QUANTIZER_MAPPING, "bitsandbytes"}:
        # transformers would only warn, and read the packed weights as plain ones.
        message = f"the checkpoint is quantised with {method}, which transformers cannot load"
        other = ", or run mlx_lm.server on a Mac and use --upstream" if method == _MLX else ""
        raise Fault("weights", message, f"Serve the model that it was made from{other}.", SETUP)
    if absent := lacked_packages(config):
        message = f"the checkpoint is quantised with {method}, which needs {' and '.join(absent)}"
        raise Fault("weights", message, f"Run `pip install {' '.join(absent)}`.", SETUP)


def is_widened(config: Any) -> bool:
    """Whether, on this machine, the weights must be turned back into plain floats."""
    method, fields = method_of(config), _fields(config)
    if method == "compressed-tensors":  # widened at the first step, at the latest
        return not fields.get("use_optimized_inference")
    if method not in _KEPT_ONLY_WITH_KERNELS:
        return False
    # The quantiser tests the hardware and the packages, and sets `dequantize` if they fall short.
    quantiser = AutoHfQuantizer.from_config(copy.deepcopy(fields), pre_quantized=True)
    quantiser.validate_environment(device_map={})
    if (options := quantiser.quantization_config).dequantize:
        return True
    return method == "mxfp4" and not _mxfp4_kernels_load(options)


def widening(config: Any) -> Any:
    """A config with which transformers widens the weights, even where it expects kernels."""
    if method_of(config) != "mxfp4":
        return config
    changed = copy.deepcopy(config)
    changed.quantization_config = _fields(config) | {"dequantize": True}
    return changed


def count_weights(auto: Any, config: Any, trust: bool) -> int:
    """The count in the unquantised model.

    Headers do not give it, as each method packs its own way.
    """
    with torch.device("meta"):
        model = auto.from_config(copy.deepcopy(config), trust_remote_code=trust)
    return sum(weight.numel() for weight in model.parameters())


def _mxfp4_kernels_load(options: Any) -> bool:
    """transformers fetches the kernels from the hub, which may be unreachable or lack a build."""
    from transformers.integrations import mxfp4

    try:
        mxfp4.replace_with_mxfp4_linear(torch.nn.Linear(1, 1), options)
        # Newer releases use a second kernel on a CPU, and would fetch it at the first step.
        if not torch.cuda.is_available() and hasattr(mxfp4, "load_megablocks_kernel"):
            mxfp4.load_megablocks_kernel()
    except Exception as error:
        log.warning("transformers cannot load its kernels for MXFP4: %s", one_line(error))
        return False
    return True


def _fields(config: Any) -> dict[str, Any]:
    parts = (config, config.get_text_config(decoder=True))
    found = [getattr(part, "quantization_config", None) for part in parts]
    stored: Any = next(filter(None, found), {})
    return dict(stored if isinstance(stored, dict) else stored.to_dict())
