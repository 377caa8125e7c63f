"""Loads what a checkpoint needs to take images. Where that fails, it still serves text."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from PIL import Image

from tokenloom_service.findings import Fault, Finding
from tokenloom_worker.checkpoint.config import Kind
from tokenloom_worker.checkpoint.faults import one_line
from tokenloom_worker.checkpoint.lora.files import changes_the_tower
from tokenloom_worker.checkpoint.quant import quantised
from tokenloom_worker.checkpoint.tensors import FileTensors
from tokenloom_worker.loading import sizing
from tokenloom_worker.loading.checkpoint import Checkpoint
from tokenloom_worker.loading.fingerprint import short_digest
from tokenloom_worker.models.spec import UnsupportedError
from tokenloom_worker.models.vision import tower as towers
from tokenloom_worker.models.vision.processor import SETTINGS_FILES, Processor
from tokenloom_worker.models.vision.use import check_inputs, image_use
from tokenloom_worker.models.vision.vision import Vision
from tokenloom_worker.resources import GIB, return_freed_memory

log = logging.getLogger(__name__)

CHECK = "images"
_IN_TRANSFORMERS = "Pass --engine transformers"
_TRIAL_SIZE = (256, 32)  # a strip, of which processors make few tiles


def load_vision(checkpoint: Checkpoint, max_images: int | None) -> tuple[Vision | None, str]:
    """Without a Vision, the second says why. That is empty for a model that never saw images."""
    config = checkpoint.stored.config
    if checkpoint.kind != Kind.CAUSAL or not getattr(config, "vision_config", None):
        return None, ""
    if max_images == 0:
        return None, "--max-images is 0"
    try:
        with warnings.catch_warnings():  # the model is built with no text layers
            warnings.filterwarnings("ignore", "Initializing zero-element tensors")
            return _load(checkpoint, max_images), ""
    except UnsupportedError as lack:
        return None, str(lack)
    except Fault as fault:
        return None, fault.finding.message
    except Exception as error:  # transformers' code can raise anything, and text must go on
        log.debug("could not load the vision half", exc_info=True)
        return None, f"its processor or tower does not work: {one_line(error)}"


def finding_on(vision: Vision | None, why_no_images: str) -> Finding | None:
    if vision:
        return Finding(CHECK, "it takes images, through its own processor and tower")
    if not why_no_images:
        return None
    remedy = "" if "--max-images" in why_no_images else "For text alone, pass --max-images 0."
    return Finding(CHECK, f"it takes no images: {why_no_images}", remedy)


def _load(checkpoint: Checkpoint, max_images: int | None) -> Vision:
    stored, placement = checkpoint.stored, checkpoint.placement
    config, text_config = stored.config, stored.config.get_text_config(decoder=True)
    folder = stored.source.first_with(*SETTINGS_FILES)
    _check_backend(checkpoint)
    if not any((folder / name).exists() for name in SETTINGS_FILES):
        raise UnsupportedError(f"it has no {SETTINGS_FILES[0]}")
    processor = Processor(folder, config, checkpoint.text.pretrained)
    if config.image_token_id not in processor.process(Image.new("RGB", _TRIAL_SIZE)).token_ids:
        raise UnsupportedError("its processor does not write the image_token_id of its config")
    # A CPU computes in float32, as the tuned decoder does.
    dtype = checkpoint.model.dtype if placement.on_gpu else torch.float32
    _check_outline(checkpoint, dtype)
    source = FileTensors(stored.files[0], quantised.packing_of(config))
    model = towers.read_without_text(config, source, dtype, placement.device)
    tower, use = towers.Tower(model, placement.threads), image_use(config, model)
    if use.rope_axes and not checkpoint.why_not_tuned:
        ropes = (attention.rope for attention in checkpoint.model.spec.attentions())
        if any(rope and len(rope.frequencies) != len(use.rope_axes) for rope in ropes):
            raise UnsupportedError(
                f"the tuned decoder lacks its RoPE for images. {_IN_TRANSFORMERS}"
            )
    with ThreadPoolExecutor(1) as thread:  # this one must keep torch's threads
        numerics = thread.submit(tower.numerics).result()
    return_freed_memory()
    pad_id = getattr(text_config, "pad_token_id", None) or 0  # Gemma 4's layers look it up too
    return Vision(
        processor=processor,
        tower=tower,
        use=use,
        numerics_id=short_digest(numerics + processor.settings),
        token_id=config.image_token_id,
        filler_id=pad_id if 0 <= pad_id < text_config.vocab_size else 0,
        width=text_config.hidden_size,
        max_images=max_images,
        longest_run=processor.usual_tokens if use.both_ways_layers else 0,
    )


def _check_backend(checkpoint: Checkpoint) -> None:
    config, placement = checkpoint.stored.config, checkpoint.placement
    if hasattr(config, "auto_map"):
        raise UnsupportedError("the checkpoint's own code is used only for text")
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise UnsupportedError(f"transformers has no image-to-text class for {config.model_type}")
    if any(changes_the_tower(files.tensors) for files in checkpoint.stored.files[1:]):
        remedy = "Merge it with peft's merge_and_unload"
        raise UnsupportedError(f"its adapter changes the vision tower. {remedy}")
    if checkpoint.why_not_tuned:
        return
    if placement.ranks > 1:
        raise UnsupportedError("a split model takes only text. Leave out --tensor-parallel")
    if placement.on_gpu:
        lack = "GPU kernels for images"
    elif any(attention.indexer for attention in checkpoint.model.spec.attentions()):
        lack = "images beside an indexer"
    else:
        return
    raise UnsupportedError(f"the tuned decoder lacks {lack}. {_IN_TRANSFORMERS}")


def _check_outline(checkpoint: Checkpoint, dtype: torch.dtype) -> None:
    """What can be told before any weight is read."""
    config = towers.without_text(checkpoint.stored.config)
    with torch.device("meta"):
        outline: Any = transformers.AutoModelForImageTextToText.from_config(config)
    check_inputs(config, outline)
    size = outline.num_parameters() * dtype.itemsize
    # The tuned decoder's weights are still to be read, and text comes first.
    pending = 0 if checkpoint.why_not_tuned else checkpoint.model.packed_bytes()
    if not sizing.fits_in_memory(size + pending):
        raise UnsupportedError(f"there is no room for its tower, of {size / GIB:.3g} GiB")
