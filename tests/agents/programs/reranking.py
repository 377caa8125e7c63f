"""Prints the three best documents, with their scores, as each of three clients finds them."""

import json
import sys

import litellm
from langchain_cohere import CohereRerank
from langchain_core.documents import Document

url, key, model, query, *texts = sys.argv[1:]

reranker = CohereRerank(base_url=url, cohere_api_key=key, model=model)
kept = reranker.compress_documents([Document(text) for text in texts], query)
rankings = [[[one.page_content, one.metadata["relevance_score"]] for one in kept]]

for provider in ("cohere", "hosted_vllm"):
    reply = litellm.rerank(f"{provider}/{model}", query, texts, top_n=3, api_base=url, api_key=key)
    rankings.append([[texts[one["index"]], one["relevance_score"]] for one in reply.results])

print(json.dumps(rankings))
