"""The options of `bench`. This module stays light, for `--help`."""

import json
from dataclasses import dataclass, replace
from typing import Any

from tokenloom.internal.rpc.security import clean_token
from tokenloom_cli.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS, Workload
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_service.process import ServiceError
from tokenloom_service.settings import Group, option

LOCAL_GATEWAY = f"http://127.0.0.1:{GatewaySettings.port}"


def _size_option(help: str) -> Any:
    return option(None, help, min=1, group=Group.WORKLOAD)


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    model: str | None = option(
        None, "The model. Default: the first that each server lists.", metavar="NAME"
    )
    api_key: str | None = option(
        None, "The API key, which is sent to every URL.", secret=True, metavar="KEY"
    )
    workload: str | None = option(
        None,
        f"Any of {', '.join(WORKLOADS)}. The options below resize these, or alone make a custom "
        f"workload. Default: {','.join(DEFAULT_WORKLOADS)}",
        metavar="NAME,...",
        group=Group.WORKLOAD,
    )
    runs: int = option(1, "Runs of each workload. Tokens per second is their median.", min=1)
    temperature: float = option(0.0, "The sampling temperature. 0 is greedy.", min=0, metavar="T")
    top_p: float | None = option(
        None, "The top_p to send. Default: the server's.", min=0, max=1, metavar="P"
    )
    extra_body: str = option("{}", "Fields to add to each request, or replace.", metavar="JSON")
    timeout: int = option(300, "Give up on a server silent for so long.", min=1, metavar="SECONDS")
    streams: int | None = _size_option("Requests in flight at once.")
    requests: int | None = _size_option("Requests in a run.")
    prompt_tokens: int | None = _size_option(
        "Tokens in each prompt, roughly, after any shared prefix."
    )
    answer_tokens: int | None = _size_option("Tokens in each answer.")

    def workloads(self) -> list[Workload]:
        if self.workload is not None:
            names = dict.fromkeys(name.strip() for name in self.workload.split(","))
            return [self._resized(_named(name)) for name in names]
        if self.streams or self.requests or self.prompt_tokens or self.answer_tokens:
            return [self._resized(replace(WORKLOADS["single"], name="custom"))]
        return [WORKLOADS[name] for name in DEFAULT_WORKLOADS]

    def body_fields(self) -> dict[str, Any]:
        """What the user wants in every request."""
        try:
            extra = json.loads(self.extra_body)
        except ValueError as error:
            raise ServiceError(f"--extra-body is not JSON: {error}") from error
        if not isinstance(extra, dict):
            raise ServiceError('--extra-body must be an object, such as {"top_k": 40}')
        if "max_tokens" in extra:  # answers would be counted against the wrong limit
            raise ServiceError("--extra-body cannot set max_tokens: use --answer-tokens")
        sampling = {"temperature": self.temperature, "top_p": self.top_p}
        return {name: value for name, value in sampling.items() if value is not None} | extra

    def headers(self) -> dict[str, str]:
        try:
            return {"Authorization": f"Bearer {clean_token(self.api_key)}"} if self.api_key else {}
        except ValueError as error:
            raise ServiceError(f"--api-key: {error}") from error

    def _resized(self, workload: Workload) -> Workload:
        if workload.passage and self.prompt_tokens:
            raise ServiceError(f"--prompt-tokens cannot change the passage of {workload.name}")
        streams = self.streams or workload.streams
        requests = self.requests or max(workload.requests, 2 * streams)
        return replace(
            workload,
            streams=min(streams, requests),
            requests=requests,
            prompt_tokens=self.prompt_tokens or workload.prompt_tokens,
            answer_tokens=self.answer_tokens or workload.answer_tokens,
        )


def _named(name: str) -> Workload:
    if name not in WORKLOADS:
        raise ServiceError(f"--workload: {name!r} is not one of {', '.join(WORKLOADS)}")
    return WORKLOADS[name]
