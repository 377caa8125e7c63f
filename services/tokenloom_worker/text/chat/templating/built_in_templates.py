"""Chat formats for checkpoints that have no template. The texts are those that models learned."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_CURIOUS = (
    "A chat between a curious {0} and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the {0}'s questions."
)


@dataclass(frozen=True, kw_only=True)
class _Format:
    system: str
    user: str
    assistant: str
    cue: str = ""  # opens the answer
    default_system: str | None = None  # None: without system text, its block is left out
    system_in_user_turn: bool = False
    stops: tuple[str, ...] = ()


def _headed(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


BUILT_IN = {
    "vicuna_v1.1": _Format(
        system="{text} ",
        user="USER: {text} ",
        assistant="ASSISTANT: {text}{eos}",
        cue="ASSISTANT:",
        default_system=_CURIOUS.format("user"),
    ),
    "llama-2": _Format(
        system="<<SYS>>\n{text}\n<</SYS>>\n\n",
        user="[INST] {text} [/INST]",
        assistant=" {text} {eos}{bos}",
        system_in_user_turn=True,
    ),
    "llama-3": _Format(
        system=_headed("system") + "{text}<|eot_id|>",
        user=_headed("user") + "{text}<|eot_id|>",
        assistant=_headed("assistant") + "{text}<|eot_id|>",
        cue=_headed("assistant"),
        stops=("<|eot_id|>", "<|end_of_text|>"),
    ),
    "mistral": _Format(
        system="{text}\n",
        user="[INST] {text} [/INST]",
        assistant=" {text}{eos}",
        system_in_user_turn=True,
    ),
    "alpaca": _Format(
        system="{text}\n\n",
        user="### Instruction: {text}\n\n",
        assistant="### Response: {text}{eos}",
        cue="### Response:",
        default_system="Below is an instruction that describes a task. "
        "Write a response that appropriately completes the request.",
    ),
    "chatml": _Format(
        system="<|im_start|>system\n{text}<|im_end|>\n",
        user="<|im_start|>user\n{text}<|im_end|>\n",
        assistant="<|im_start|>assistant\n{text}<|im_end|>\n",
        cue="<|im_start|>assistant\n",
        default_system="You are a helpful assistant.",
        stops=("<|im_end|>", "<|im_start|>", "<|endoftext|>"),
    ),
    "zephyr": _Format(
        system="<|system|>\n{text}{eos}\n",
        user="<|user|>\n{text}{eos}\n",
        assistant="<|assistant|>\n{text}{eos}\n",
        cue="<|assistant|>\n",
        default_system="",
    ),
    "gemma": _Format(
        system="{text}\n\n",
        user="<start_of_turn>user\n{text}<end_of_turn>\n",
        assistant="<start_of_turn>model\n{text}<end_of_turn>\n",
        cue="<start_of_turn>model\n",
        system_in_user_turn=True,
        stops=("<end_of_turn>",),
    ),
    "zero_shot": _Format(
        system="{text}\n",
        user="### Human: {text}\n",
        assistant="### Assistant: {text}\n",
        cue="### Assistant:",
        default_system=_CURIOUS.format("human"),
        stops=("\n###", "###"),
    ),
    "raw": _Format(system="{text}", user="{text}", assistant="{text}"),
}

# The first match wins, so a fine-tune's name goes before the name of its base model.
_BY_NAME = (
    (
        r"vicuna(?!.*v0)|longchat|wizardlm.*(13|30|70)b|\bcamel|xwin-lm|llava(?!.*34b)",
        "vicuna_v1.1",
    ),
    (r"guanaco|vicuna", "zero_shot"),
    (r"openhermes-2|hermes-[23]|dolphin.*mi[sx]tral|mistral.*openorca", "chatml"),
    (r"alpaca|nous-hermes|wizardcoder", "alpaca"),
    (r"zephyr|notus|tinyllama", "zephyr"),
    (r"gemma", "gemma"),
    (r"codellama|llama[-_]?2(?!\d)", "llama-2"),
    (r"mi[sx]tral", "mistral"),
    (r"qwen", "chatml"),
    (r"llama[-_]?3(?![\db])", "llama-3"),
)


def guess(model_name: str) -> str | None:
    matches = (name for pattern, name in _BY_NAME if re.search(pattern, model_name.lower()))
    return next(matches, None)


class BuiltInTemplate:
    """Leaves the first BOS to the tokenizer."""

    adds_special_tokens = False

    def __init__(self, name: str, bos: str | None, eos: str | None) -> None:
        self._format = BUILT_IN[name]
        self._tokens = {"bos": bos or "", "eos": eos or "\n"}
        self.source = name
        self.stops = self._format.stops

    def render(self, turns: Sequence[Mapping[str, Any]], cue: bool, **_: Any) -> str:
        form = self._format
        given = [turn["content"] for turn in turns if turn["role"] == "system"]
        system = "\n\n".join(filter(None, given)) or form.default_system
        pending = "" if system is None else form.system.format(text=system, **self._tokens)
        parts, pending = ([], pending) if form.system_in_user_turn else ([pending], "")
        for turn in turns:
            if turn["role"] == "assistant":
                parts.append(form.assistant.format(text=turn["content"], **self._tokens))
            elif turn["role"] != "system":
                parts.append(form.user.format(text=pending + turn["content"], **self._tokens))
                pending = ""
        if pending:
            parts.append(form.user.format(text=pending, **self._tokens))
        return "".join(parts) + (form.cue if cue else "")
