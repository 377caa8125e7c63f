"""The models, GGUF files and adapters that the benchmarks serve."""
