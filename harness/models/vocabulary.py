"""Small tokenizers of the two kinds that checkpoints have."""

from tokenizers import Tokenizer, decoders, models, normalizers, processors

WORDS = ["▁go", "go", "▁HA", "HA", "LT", "▁red", "▁green", "▁blue", "go!HALTx", "▁"]
CONTROL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*CONTROL, *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
ID = {token: index for index, token in enumerate(TOKENS)}
BOS, EOS, END_OF_TURN = ID["<s>"], ID["</s>"], ID["<|im_end|>"]

CHATML = (
    "{# It may write <think> and </think>. #}"
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)


def byte_ids(text):
    return [len(CONTROL) + byte for byte in text.encode()]


def sentencepiece_like():
    """Llama 2's kind: spaces are ▁, the first is stripped, and unknown characters become bytes."""
    tokenizer = Tokenizer(models.BPE(ID, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def pretrained(chat_template=CHATML, **options):
    from transformers import PreTrainedTokenizerFast

    options = {"bos_token": "<s>", "eos_token": "</s>"} | options
    return PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_like(), chat_template=chat_template, **options
    )
