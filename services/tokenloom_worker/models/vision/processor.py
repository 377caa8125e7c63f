"""A checkpoint's own processor, for one image at a time, and without torchvision."""

import copy
import inspect
import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL.Image import Image
from transformers.models.auto import image_processing_auto, processing_auto

from tokenloom_worker.checkpoint.faults import read_json

SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json")


class Processed(NamedTuple):
    text: str  # what takes the place of the image's token in a prompt
    token_ids: list[int]  # of that text
    inputs: dict[str, Any]  # for the tower


class Processor:
    def __init__(self, folder: Path, config: Any, tokenizer: Any) -> None:
        self._processor = _read(folder, config, tokenizer)
        self.image_token = str(self._processor.image_token)
        # The files as they are stored: transformers' view of them differs between its releases.
        self.settings = json.dumps([read_json(folder / n) for n in SETTINGS_FILES], sort_keys=True)

    @property
    def usual_tokens(self) -> int:
        """Of an image, where the processor has such a number."""
        return int(getattr(self._processor, "image_seq_length", 0))

    def process(self, image: Image) -> Processed:
        outputs = dict(
            self._processor(
                images=[image],
                text=[self.image_token],
                add_special_tokens=False,
                return_text_replacement_offsets=True,
            )
        )
        [[replaced]] = outputs.pop("text_replacement_offsets")
        token_ids = np.asarray(outputs.pop("input_ids"))[0].tolist()
        outputs.pop("attention_mask", None)
        return Processed(replaced["replacement"], token_ids, outputs)


def _read(folder: Path, config: Any, tokenizer: Any) -> Any:
    """AutoProcessor would also load a processor of videos, which needs torchvision."""
    own_class = _processor_class(config.model_type)

    class ImagesOnly(own_class):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, *_: Any) -> None:
            """The processors of video and audio are None."""

    stored, _ = own_class.get_processor_dict(folder)
    accepted = inspect.signature(own_class.__init__).parameters
    arguments = {name: value for name, value in stored.items() if name in accepted}
    arguments |= dict.fromkeys(own_class.get_attributes())
    # Always Pillow's, so that replicas resize alike whether they have torchvision or not.
    auto = image_processing_auto.AutoImageProcessor
    arguments["image_processor"] = auto.from_pretrained(folder, config=config, backend="pil")
    arguments["tokenizer"] = copy.deepcopy(tokenizer)  # processors add tokens to it
    return ImagesOnly(**arguments)


def _processor_class(model_type: str) -> Any:
    name = processing_auto.PROCESSOR_MAPPING_NAMES[model_type]
    if name != "PixtralProcessor" or transformers.utils.is_torchvision_available():
        return processing_auto.processor_class_from_name(name)
    # It imports one function from a module that needs torchvision, and Pillow's twin has it too.
    package = "transformers.models.pixtral"
    twin = import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", twin)
    return import_module(f"{package}.processing_pixtral").PixtralProcessor
