"""A BERT-like encoder in float32: whole inputs, end to end, with no padding and no cache."""
