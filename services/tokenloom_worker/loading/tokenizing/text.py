"""Loads a checkpoint's tokenizer, and chooses its chat template."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenloom_service.findings import CHECKPOINT, SETUP, Blame, Fault, Finding
from tokenloom_worker.checkpoint import defaults
from tokenloom_worker.checkpoint.config import Kind, is_classifier
from tokenloom_worker.checkpoint.faults import (
    one_line,
    raise_if_not_the_checkpoints,
    read_json,
)
from tokenloom_worker.checkpoint.resolve import Source
from tokenloom_worker.loading.tokenizing.tokenizer_files import (
    COPY_TOKENIZER,
    TEKKEN,
    TOKENIZER_FILES,
    own_files,
    read_tokenizer,
    template_for_tekken,
)
from tokenloom_worker.text.chat.format import ChatFormat
from tokenloom_worker.text.chat.templating import built_in_templates
from tokenloom_worker.text.chat.templating.templates import (
    JinjaTemplate,
    Template,
    try_render,
    turn_markers,
)
from tokenloom_worker.text.scoring.template_pairs import PairTemplate
from tokenloom_worker.text.tokenizer import Tokenizer

_CHOOSE = f"give --chat-template a Jinja file or one of {', '.join(built_in_templates.BUILT_IN)}."

TokenizerReader = Callable[[], tuple[Any, list[Finding]]]


@dataclass(frozen=True)
class Text:
    pretrained: Any
    tokenizer: Tokenizer
    chat_format: ChatFormat | None
    findings: list[Finding]
    only_reranks: bool = False  # its template takes a query and a document, and no conversation


def load_text(
    source: Source,
    config: Any,
    kind: Kind,
    model: str,
    chat_template: str | None,
    trust: bool,
    from_gguf: TokenizerReader | None = None,
) -> Text:
    """`model` is the name that the user gave, which may suggest a template."""

    def reader(place: Path) -> TokenizerReader:
        if from_gguf and place == source.folder:
            return from_gguf
        return partial(read_tokenizer, place, config, trust)

    folder = source.first_with(*TOKENIZER_FILES)
    pretrained, findings = _checked_tokenizer(reader(folder), folder, source, config)
    if kind == Kind.ENCODER:
        if chat_template and is_classifier(config):
            pretrained.chat_template = _read_template(Path(chat_template).expanduser())
            if not PairTemplate(pretrained, pretrained.chat_template).prints_pairs:
                message = 'a classifier\'s template must print the roles "query" and "document"'
                raise Fault("template", message, "Mend it, or leave --chat-template out.", SETUP)
        elif chat_template:
            message = "an embedding model takes no --chat-template"
            raise Fault("template", message, "Leave it out.", SETUP)
        return Text(pretrained, Tokenizer(pretrained), None, findings)
    blame: Blame = SETUP if chat_template else CHECKPOINT
    try:
        if not chat_template:
            pretrained.chat_template = _stored_template(pretrained, folder, source, reader)
        template, why = _choose_template(pretrained, source, model, chat_template)
        if from_gguf and not (chat_template or source.adapter):
            # llama.cpp adds the BOS itself, so some who convert a model cut it from the template.
            template.adds_special_tokens = False
        if only_reranks := _only_reranks(template, pretrained):
            # Chats are refused. This one lets the rest of the pipeline serve plain prompts.
            ends = pretrained.bos_token, pretrained.eos_token
            template = built_in_templates.BuiltInTemplate("zero_shot", *ends)
        markers = turn_markers(template, pretrained)
        tokenizer = Tokenizer(pretrained, markers, closes=kind == Kind.ENCODER_DECODER)
        chat_format = ChatFormat(template, tokenizer)
        findings += why if only_reranks else [*why, *chat_format.findings]
        return Text(pretrained, tokenizer, chat_format, findings, only_reranks)
    except Fault:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        raise_if_not_the_checkpoints(error, "template", "the chat template")
        message = f"the chat template does not work: {one_line(error)}"
        raise Fault("template", message, f"Mend it, or {_CHOOSE}", blame) from error


def check_sizes(text: Text, rows: int) -> Finding:
    """`rows` is the number of tokens that the model has embeddings for."""
    tokens = text.tokenizer.size
    message = f"the tokenizer has {tokens} tokens, and the model {rows} embeddings"
    if tokens <= rows:
        spare = ": the spare ones are never sampled" if tokens < rows else ""
        return Finding("tokenizer", message + spare)
    names = text.pretrained.convert_ids_to_tokens(list(range(rows, tokens)))
    remedy = "Call resize_token_embeddings before training, or use the base model's tokenizer."
    if text.chat_format and max(text.chat_format.example_ids) >= rows:
        message += ", so every chat would hold one of the tokens that have none"
        return Finding("tokenizer", message, remedy, CHECKPOINT, list(map(repr, names)))
    message += ", so a prompt is refused if it holds one of these"
    return Finding("tokenizer", message, remedy, None, list(map(repr, names)))


def _only_reranks(template: Template, pretrained: Any) -> bool:
    chats = "Hi!" in try_render(template, [{"role": "user", "content": "Hi!"}], cue=True)
    return not chats and PairTemplate(pretrained, template.source).prints_pairs


def _checked_tokenizer(
    read: TokenizerReader, folder: Path, source: Source, config: Any
) -> tuple[Any, list[Finding]]:
    try:
        pretrained, findings = read()
        rows = getattr(config.get_text_config(decoder=True), "vocab_size", 0)
        if (tokens := len(pretrained)) < rows // 2:  # without its files, transformers makes a stub
            message = f"the tokenizer in {folder} has {tokens} tokens, and the model {rows}"
            raise Fault("tokenizer", message, COPY_TOKENIZER)
    except Fault as fault:
        if (failure := source.failed_download) and fault.finding.blame == CHECKPOINT:
            message = f"{failure.message}, and {fault.finding.message}"
            raise Fault("tokenizer", message, failure.remedy, SETUP) from fault
        raise
    return pretrained, findings


def _stored_template(
    pretrained: Any, folder: Path, source: Source, reader: Callable[[Path], TokenizerReader]
) -> Any:
    """An adapter's template wins over its base's. `pretrained` was read from `folder`."""
    for place in filter(None, (source.adapter, source.folder)):
        if place == folder:
            template = pretrained.chat_template
        elif place == source.folder:
            template = reader(place)()[0].chat_template
        elif (place / "chat_template.jinja").exists():
            template = _read_template(place / "chat_template.jinja")
        else:
            template = None
        # A vision model may have it only in its processor's file, which no tokenizer reads.
        if template := template or read_json(place / "chat_template.json").get("chat_template"):
            return template
    return None


def _choose_template(
    pretrained: Any, source: Source, model: str, wanted: str | None
) -> tuple[Template, list[Finding]]:
    warnings: list[Finding] = []

    def built_in(name: str, why: str, remedy: str = "") -> tuple[Template, list[Finding]]:
        template = built_in_templates.BuiltInTemplate(
            name, pretrained.bos_token, pretrained.eos_token
        )
        chosen = Finding("template", f"the chat template is {name}, {why}", remedy)
        return template, [*warnings, chosen]

    if wanted in built_in_templates.BUILT_IN:
        return built_in(str(wanted), "as --chat-template says")
    if wanted:
        pretrained.chat_template = _read_template(Path(wanted).expanduser())
    if pretrained.chat_template:
        origin = f"{wanted}, as --chat-template says" if wanted else "the checkpoint's own"
        return JinjaTemplate(pretrained), [Finding("template", f"the chat template is {origin}")]
    if (tekken := source.first_with(TEKKEN) / TEKKEN).exists():
        message = f"the chat template is mistral-common's for {TEKKEN}, as the checkpoint has none"
        try:
            return template_for_tekken(pretrained, tekken), [Finding("template", message)]
        except Fault as fault:
            if not own_files(tekken.parent):
                raise
            # The tokenizer has its own files, so all but chats work without this one.
            warnings.append(replace(fault.finding, blame=None))
    trained_from = read_json(source.folder / "config.json").get("_name_or_path") or ""
    trained_from = pretrained.name_or_path if source.is_gguf else trained_from
    names = (Path(model).name, source.base_name, str(trained_from), model)
    for name in names:
        if guess := built_in_templates.guess(name):
            return built_in(guess, f"as the checkpoint has none, and the name {name} suggests it")
    why = "as the checkpoint has none, and no name suggests one"
    return built_in("zero_shot", why, f"If it was trained to chat, {_CHOOSE}")


def _read_template(path: Path) -> Any:
    if not path.is_file():
        message = f"--chat-template {path} is neither a file nor a built-in name"
        raise Fault("template", message, f"Please {_CHOOSE}", SETUP)
    if path.suffix == ".json":  # tokenizer_config.json or chat_template.json
        template = read_json(path).get("chat_template")
    else:
        template = path.read_text(encoding="utf-8-sig")
    if not (template and isinstance(template, str)):
        raise ValueError(f"{path} holds no single chat_template")
    return template


def end_ids_of(config: Any, generation_config: dict[str, Any], text: Text, size: int) -> list[int]:
    configs = (config, config.get_text_config(decoder=True))
    return defaults.end_token_ids(
        size,
        text.pretrained.eos_token_id,
        *(getattr(part, "eos_token_id", None) for part in configs),
        generation_config.get("eos_token_id"),
        text.chat_format.end_ids if text.chat_format else None,
    )
