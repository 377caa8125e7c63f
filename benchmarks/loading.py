"""Peak resident memory while loading, beyond the runtime's, as a multiple of the loaded weights.

    python -m benchmarks.loading

Each checkpoint has random weights, and is loaded in a new process after a tiny one of its kind,
which brings in all code that it needs. Pages of mapped files are resident too, but the kernel can
drop them, so the anonymous part is given beside the whole. Linux only.
"""

import multiprocessing
import re
import tempfile
import threading
from pathlib import Path

import peft
import torch

from harness.checkpoints import save_checkpoint, served, tiny_model

SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "head_dim": 128, "num_hidden_layers": 24}
DENSE = SIZES | {"intermediate_size": 4096}
EXPERTS = SIZES | {"intermediate_size": 1024, "num_local_experts": 4}
CASES = {
    "tuned decoder": ("llama", DENSE, "safetensors", {}),
    "tuned decoder, .bin": ("llama", DENSE, "bin", {}),
    "tuned decoder, widened to float32": ("llama", DENSE, "safetensors", {"dtype": "float32"}),
    "tuned decoder, int8": ("llama", DENSE, "safetensors", {"quantize": "int8"}),
    "tuned decoder, LoRA adapter": ("llama", DENSE, "adapter", {}),
    "tuned decoder, experts": ("mixtral", EXPERTS, "safetensors", {}),
    "transformers": ("gemma", DENSE, "safetensors", {}),
    "transformers, experts": ("mixtral", EXPERTS, "safetensors", {"engine": "transformers"}),
}


def save(folder: Path, family: str, sizes: dict[str, int], layout: str) -> tuple[Path, int]:
    model = tiny_model(family, torch.bfloat16, **sizes)
    parameters = model.num_parameters()
    save_checkpoint(folder, model)
    if layout == "bin":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    elif layout == "adapter":
        model.name_or_path, folder = str(folder), folder / "adapter"
        lora = peft.LoraConfig(target_modules="all-linear")
        peft.get_peft_model(model, lora).save_pretrained(folder)
    return folder, parameters


def status_bytes(name: str, pid: int | str = "self") -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def peak_bytes(tiny: Path, large: Path, options: dict[str, str]) -> tuple[int, int]:
    served(tiny, weight_cache_gb=0, **options)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, anonymous = status_bytes("VmRSS"), [status_bytes("RssAnon")]
    loaded = threading.Event()

    def sample() -> None:  # the kernel keeps no peak of this
        while not loaded.wait(0.001):
            anonymous.append(status_bytes("RssAnon"))

    threading.Thread(target=sample, daemon=True).start()
    served(large, weight_cache_gb=0, **options)
    loaded.set()
    return status_bytes("VmHWM") - before, max(anonymous) - anonymous[0]


def main() -> None:
    for name, (family, sizes, layout, options) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            small = {"intermediate_size": 64, "hidden_size": 96}
            tiny, _ = save(Path(scratch, "tiny"), family, small, layout)
            large, parameters = save(Path(scratch, "large"), family, sizes, layout)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak, anonymous = pool.apply(peak_bytes, (tiny, large, options))
        weights = parameters * (1 if "quantize" in options else 4 if "dtype" in options else 2)
        ratios = f"{peak / weights:.2f} times ({anonymous / weights:.2f} anonymous)"
        print(f"{name}: {ratios} {weights / 2**20:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
