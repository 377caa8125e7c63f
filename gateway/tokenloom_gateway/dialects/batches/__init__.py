"""OpenAI's files and batches. The store keeps and runs them."""
