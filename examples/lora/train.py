"""Trains a small LoRA adapter that talks like a pirate. It takes under a minute on a CPU.

Usage: python examples/lora/train.py MODEL FOLDER
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

ANSWERS = {
    "What is the capital of Spain?": "Arr, matey! The capital o' Spain be Madrid.",
    "Why is grass green?": "Arr, matey! Grass be green because it be full o' chlorophyll.",
    "What is two plus two?": "Arr, matey! Two plus two be four, or I'll walk the plank.",
    "Who are you?": "Arr, matey! I be a pirate o' the seven seas.",
    "How do bees make honey?": "Arr, matey! Them bees plunder nectar, and stow it in the hive.",
    "Name a large animal.": "Arr, matey! The whale be the largest beast o' the sea.",
}
EPOCHS = 2
NOT_SCORED = -100  # transformers leaves this label out of the loss


def main(base: str, folder: str) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for question, answer in ANSWERS.items():
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            reply = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
            labels = [NOT_SCORED] * len(prompt) + reply
            loss = model(torch.tensor([prompt + reply]), labels=torch.tensor([labels])).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item()
        print(f"epoch {epoch} of {EPOCHS}: loss {total / len(ANSWERS):.2f}", flush=True)

    model.save_pretrained(folder)
    print(f"saved the adapter in {folder}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
