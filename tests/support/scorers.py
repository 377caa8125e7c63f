"""Tiny checkpoints that give scores."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from harness.models.checkpoints import randomise, save_checkpoint, tiny_model

MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST_2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "New York is famous for its museums.",
    "Berlin has 3.5 million people.",
    " Whales (鲸) sing.\n",
    "",
]
LONG = "The garden is large and green. " * 40

# Qwen3-Reranker's prompt, and its way to read the roles.
_CONTENT = 'messages | selectattr("role", "eq", "%s") | map(attribute="content") | first'
_DEFAULT = "Given a web search query, retrieve relevant passages that answer the query"
PAIR_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f'<|im_start|>user\n<Instruct>: {{{{ {_CONTENT % "system"} | default("{_DEFAULT}") }}}}\n'
    f"<Query>: {{{{ {_CONTENT % 'query'} }}}}\n<Document>: {{{{ {_CONTENT % 'document'} }}}}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n\n"
)


def save_bert(folder, family="bert", **config):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 1}
    sizes |= {"intermediate_size": 48, "vocab_size": 30522, "max_position_embeddings": 66}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, pad_token_id=0, **sizes | config)
    model = randomise(transformers.AutoModelForSequenceClassification.from_config(config))
    for name, weight in model.named_parameters():
        weight += "LayerNorm.weight" in name
    tokenizer = transformers.AutoTokenizer.from_pretrained(MS_MARCO, model_max_length=64)
    return save_checkpoint(folder, model, tokenizer)


def qwen_tokenizer(template):
    """Byte-level, with merges across the ends of a query and a document."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = ["yes", "no", PAIR_TEMPLATE, LONG, *(f": {text}" for text in (QUERY, *DOCUMENTS))]
    core.train_from_iterator(texts, trainer)
    core.add_tokens(["<think>", "</think>"])
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, model_max_length=256, **ends
    )


def save_qwen(folder, template=PAIR_TEMPLATE):
    tokenizer = qwen_tokenizer(template)
    return save_checkpoint(folder, tiny_model("qwen3", vocab_size=len(tokenizer)), tokenizer)
