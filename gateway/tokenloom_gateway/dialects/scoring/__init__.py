"""Reranking and classification, in the shapes of Cohere, Jina, TEI and vLLM."""
