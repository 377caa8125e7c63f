"""LoRA adapters that run beside their base, unmerged. Nothing here imports torch."""
