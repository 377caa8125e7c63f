"""The clients. Each finds workers, picks one for every generation, and survives its loss."""

import asyncio
from collections.abc import Sequence
from typing import Self, Unpack

from tokenloom._generation import AsyncGeneration, Generation
from tokenloom._options import ChatOptions, Options
from tokenloom._tls import TLS
from tokenloom.internal import requests
from tokenloom.internal.mesh.mesh import Mesh
from tokenloom.internal.requests import Messages, Prompt
from tokenloom.internal.resuming.inbox import Part
from tokenloom.internal.resuming.resumption import Resumption
from tokenloom.internal.rpc import addresses
from tokenloom.internal.rpc.security import Security
from tokenloom.internal.rpc.transport import DEFAULT_REPLICA_WAIT, LOCAL_MESH
from tokenloom.v1.embed_pb2 import ScoreResponse
from tokenloom.v1.generate_pb2 import Start
from tokenloom.v1.model_pb2 import Model
from tokenloom.v1.registry_pb2 import Worker


class _Client:
    def __init__(
        self,
        address: str | Sequence[str] = LOCAL_MESH,
        *,
        token: str | None = None,
        tls: TLS | None = None,
        replica_wait: float = DEFAULT_REPLICA_WAIT,
    ) -> None:
        """Connects in the background.

        Args:
            address: HOST:PORT of registries or of gateways' gRPC ports, as a list or with commas.
                With a registry the client talks to workers itself; with a gateway, only to that.
            token: The mesh token for a registry, or an API key for a gateway.
            tls: Turns TLS on.
            replica_wait: How many seconds a generation that lost its worker waits for another.
        """
        self._mesh = Mesh(addresses.parse_list(address), Security(token, tls), replica_wait)
        self._token = (token or "").strip()

    def _part(self, start: Start, options: Options) -> Part | None:
        """None unless the generation is to be resumable."""
        last_event_id = options.get("last_event_id")
        if not (last_event_id or options.get("resumable")):
            return None
        # No server relies on these ids, so their check value needs no secret.
        request = start.spec.SerializeToString(deterministic=True)
        resumption = Resumption("", request, self._token, "last_event_id", last_event_id)
        return Part(resumption)


class Client(_Client):
    """A blocking client. One is enough for a process: any number of threads can share it.

    Every method raises TokenloomError on failure.
    """

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Generation:
        """Answers a list of {"role", "content"}, or one user's text. Returns once accepted."""
        return self._generate(requests.chat_start(messages, options), options)

    def complete(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continues text or token ids, with no chat template. Returns once accepted."""
        return self._generate(requests.completion_start(prompt, options), options)

    def tokenize(
        self, prompt_or_messages: Messages, /, **options: Unpack[ChatOptions]
    ) -> list[int]:
        """The ids that `complete` starts from for a string, or `chat` for a list of messages.

        It takes a generation's options as they are, and reads `timeout` and those that a template
        does. It cuts nothing, so it refuses `truncate_prompt_tokens`.
        """
        request = requests.tokenize_request(prompt_or_messages, options)
        return list(self._mesh.tokenize(request, options.get("timeout")).result().token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str | None = None) -> str:
        """Control tokens are spelt out."""
        return self._mesh.detokenize(requests.detokenize_request(token_ids, model)).result().text

    def embed(
        self,
        inputs: Sequence[Prompt],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        timeout: float | None = None,
        prompt_name: str | None = None,
        input_type: str | None = None,
    ) -> list[list[float]]:
        """A vector for each text or list of token ids. One string counts as a list of one.

        `input_type` is "query" or "document", and chooses the checkpoint's prompt for such a text.
        `prompt_name` chooses any of its prompts.
        """
        request = requests.embed_request(
            inputs, model, dimensions, truncate, prompt_name, input_type
        )
        response = self._mesh.embed(request, timeout).result()
        return [list(vector.values) for vector in response.embeddings]

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str | None = None,
        instruction: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[tuple[int, float]]:
        """Each document's index and score, best first."""
        request = requests.rerank_request(query, documents, model, instruction, truncate)
        return _ranking(self._mesh.score(request, timeout).result())

    def classify(
        self,
        texts: Sequence[str],
        *,
        model: str | None = None,
        truncate: bool = False,
        timeout: float | None = None,
    ) -> list[dict[str, float]]:
        """Each text's score for each label. One string counts as a list of one."""
        request = requests.classify_request(texts, model, truncate)
        return _by_label(self._mesh.score(request, timeout).result())

    def models(self) -> list[Model]:
        return self._mesh.models()

    def describe(self, model: str | None = None) -> Model:
        return self._mesh.describe(model or "")

    def workers(self) -> list[Worker]:
        return [worker for worker in self._mesh.workers() if worker.models]

    def close(self) -> None:
        """Cancels live generations, and ends the client's connections and threads."""
        self._mesh.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, start: Start, options: Options) -> Generation:
        generation = Generation(self._mesh, start, self._part(start, options))
        return generation._await_acceptance()._catch_up()


class AsyncClient(_Client):
    """Client, for asyncio. Any number of event loops can share one."""

    async def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> AsyncGeneration:
        return await self._generate(requests.chat_start(messages, options), options)

    async def complete(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGeneration:
        return await self._generate(requests.completion_start(prompt, options), options)

    async def tokenize(
        self, prompt_or_messages: Messages, /, **options: Unpack[ChatOptions]
    ) -> list[int]:
        request = requests.tokenize_request(prompt_or_messages, options)
        response = await self._mesh.awaiting(self._mesh.tokenize, request, options.get("timeout"))
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str | None = None) -> str:
        request = requests.detokenize_request(token_ids, model)
        return (await self._mesh.awaiting(self._mesh.detokenize, request)).text

    async def embed(
        self,
        inputs: Sequence[Prompt],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        timeout: float | None = None,
        prompt_name: str | None = None,
        input_type: str | None = None,
    ) -> list[list[float]]:
        request = requests.embed_request(
            inputs, model, dimensions, truncate, prompt_name, input_type
        )
        response = await self._mesh.awaiting(self._mesh.embed, request, timeout)
        return [list(vector.values) for vector in response.embeddings]

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        model: str | None = None,
        instruction: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[tuple[int, float]]:
        request = requests.rerank_request(query, documents, model, instruction, truncate)
        return _ranking(await self._mesh.awaiting(self._mesh.score, request, timeout))

    async def classify(
        self,
        texts: Sequence[str],
        *,
        model: str | None = None,
        truncate: bool = False,
        timeout: float | None = None,
    ) -> list[dict[str, float]]:
        request = requests.classify_request(texts, model, truncate)
        return _by_label(await self._mesh.awaiting(self._mesh.score, request, timeout))

    async def models(self) -> list[Model]:
        return await asyncio.to_thread(self._mesh.models)

    async def describe(self, model: str | None = None) -> Model:
        return await asyncio.to_thread(self._mesh.describe, model or "")

    async def workers(self) -> list[Worker]:
        return [worker for worker in await asyncio.to_thread(self._mesh.workers) if worker.models]

    async def close(self) -> None:
        await asyncio.to_thread(self._mesh.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _generate(self, start: Start, options: Options) -> AsyncGeneration:
        generation = AsyncGeneration(self._mesh, start, self._part(start, options))
        await generation._await_acceptance()
        return await generation._catch_up()


def _ranking(response: ScoreResponse) -> list[tuple[int, float]]:
    scores = enumerate(scores.values[0] for scores in response.scores)
    return sorted(scores, key=lambda pair: -pair[1])


def _by_label(response: ScoreResponse) -> list[dict[str, float]]:
    return [dict(zip(response.labels, scores.values, strict=True)) for scores in response.scores]
