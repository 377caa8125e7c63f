"""Random LoRA adapters, and peft as their oracle."""

import copy
import json

import torch
from safetensors.torch import save_file

WEIGHTS = "adapter_model.safetensors"


def random_lora(folder, model, seed=0, dtype=torch.float32, spread=0.1, **config):
    """Without peft, which is slow. `model` gives only shapes, and `target_modules` is a list."""
    config = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj", "v_proj"]} | config
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in config["target_modules"]:
            outputs, inputs = module.weight.shape
            for side, shape in (("A", (config["r"], inputs)), ("B", (outputs, config["r"]))):
                values = torch.randn(shape, generator=generator) * spread
                tensors[f"base_model.model.{name}.lora_{side}.weight"] = values.to(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def trained_lora(folder, model, seed=0, dtype=torch.float32, **config):
    """As peft itself saves one. Returns peft's model, in which it is not merged."""
    import peft

    torch.manual_seed(seed)
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 4} | config))
    trained = [weight for weight in wrapped.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data = (torch.randn_like(weight) * 0.1).to(dtype)
    wrapped.save_pretrained(folder)
    for weight in trained:
        weight.data = weight.data.float()
    return wrapped.requires_grad_(False).eval()


def listed(**folders):
    """The value of --adapters."""
    return ",".join(f"{name}={folder}" for name, folder in folders.items())


def loaded(model):
    """A served model's adapters, by name, as a Chunk carries them."""
    return {one.info.names[0]: model.backend.adapters.load(one.read()) for one in model.adapters}
