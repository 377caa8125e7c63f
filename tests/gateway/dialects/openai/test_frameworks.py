"""Agent and evaluation frameworks, with nothing changed but the base URL."""

from typing import Literal

import pydantic
import pytest

from harness.cluster import SMOLLM
from harness.stub_worker import script
from harness.tools import call

QUESTION = "What is the capital of France? Answer in JSON."


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]
    in_europe: bool


def test_openais_parse_helpers(smollm):
    client, options = smollm.openai(), {"model": SMOLLM, "temperature": 0}

    chat = client.chat.completions.parse(
        messages=[{"role": "user", "content": QUESTION}], response_format=Capital, **options
    )
    response = client.responses.parse(input=QUESTION, text_format=Capital, **options)

    assert chat.choices[0].message.parsed == response.output_parsed
    assert response.output_parsed.city == "Paris"


def test_langchain(smollm):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model=SMOLLM, base_url=f"{smollm.url}/v1", api_key="none", temperature=0, max_tokens=80
    )

    calls = model.bind_tools([Capital], tool_choice="Capital").invoke(QUESTION).tool_calls

    assert "Paris" in "".join(
        chunk.content for chunk in model.stream("What is the capital of France?")
    )
    assert model.with_structured_output(Capital).invoke(QUESTION).city == "Paris"
    assert [call["name"] for call in calls] == ["Capital"] and Capital(**calls[0]["args"])


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_a_tool_loop_in_the_agents_sdk(mesh, api):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def lookup(sku: int) -> str:
        """Finds a product."""
        asked.append(sku)
        return script('{"city": "Rome", "in_europe": true}')

    client = openai.AsyncOpenAI(base_url=f"{mesh.gateway.url}/v1", api_key="none")
    model = getattr(agents, api)("stub", client)
    agent = agents.Agent(name="Clerk", model=model, tools=[lookup], output_type=Capital)

    result = agents.Runner.run_sync(agent, script(call(sku=7)))

    assert asked == [7] and result.final_output == Capital(city="Rome", in_europe=True)


@pytest.mark.slow
def test_lm_eval_gives_the_log_likelihoods_of_its_own_backend(smollm, tmp_path):
    import datasets
    import lm_eval

    passage = "Whales (鲸) live in the sea, and a garden has roses in it. " * 3  # a shared prefix
    rows = [
        {"q": f"{passage}Whales live in the", "options": ["sea", "old garden shed"], "a": 0},
        {"q": f"{passage}The capital of France is", "options": ["Rome", "Paris"], "a": 1},
    ]
    task = {
        "task": "small",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": "a",
        "metric_list": [{"metric": "acc"}],
    }

    def likelihoods(backend, **arguments):
        results = lm_eval.simple_evaluate(
            backend, arguments, [dict(task)], device="cpu", bootstrap_iters=0
        )
        return [pair for sample in results["samples"]["small"] for pair in sample["filtered_resps"]]

    url = f"{smollm.url}/v1/completions"
    ours = likelihoods(
        "local-completions", model=SMOLLM, base_url=url, tokenizer_backend="huggingface"
    )
    theirs = likelihoods("hf", pretrained=SMOLLM, dtype="float32")

    assert len(ours) == 4 and [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    # Our KV cache is float16, and theirs float32.
    expected = pytest.approx([value for value, _ in theirs], abs=1e-3, rel=1e-3)
    assert [value for value, _ in ours] == expected
