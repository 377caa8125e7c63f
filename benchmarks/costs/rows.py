"""The worst requests that are known, for benchmarks.costs. To add one, add a row to ROWS."""

from collections.abc import Iterator
from typing import Any

import grpc

from benchmarks.costs.senders import Row, call, post, posted, raw, unread_stream
from harness.loads.raw_http import MIB, head
from harness.loads.streams import spec
from tokenloom.v1 import generate_pb2 as pb

FULL = 8 * MIB - 4096  # leaves room for a body's other fields
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
ONE = {"max_tokens": 1}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


def words(count: int) -> str:
    return " sky" * count


def starts(count: int, wanted: pb.GenerationSpec, **fields: Any) -> Iterator[pb.GenerateRequest]:
    return (pb.GenerateRequest(id=n, start=pb.Start(spec=wanted, **fields)) for n in range(count))


def updates(count: int) -> Iterator[pb.GenerateRequest]:
    yield from starts(1, spec(**ENDLESS), window=0)
    update = pb.Update(parameters={"logit_bias": dict.fromkeys(range(4096), 1)})
    yield from (pb.GenerateRequest(id=0, update=update) for _ in range(count))


def field(number: int, content: bytes) -> bytes:
    """A protobuf field, so that millions of entries need not be built to be sent."""
    size = pb.Grant(tokens=len(content)).SerializeToString()[1:]
    return bytes([number << 3 | 2]) + size + content


def complete(wanted: pb.GenerationSpec) -> bytes:
    return pb.CompleteRequest(spec=wanted).SerializeToString()


def scored(tokens: int, **fields: Any) -> dict[str, Any]:
    return {"prompt": words(tokens), "echo": True, "logprobs": 20} | ONE | fields


def tool(parameters: Any, name: str = "f") -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def keyed(count: int, value: Any) -> dict[str, Any]:
    return dict.fromkeys(map(str, range(count)), value)


TOP = {"max_tokens": 8000, "ignore_eos": True}
CUT = {"truncate_prompt_tokens": 100} | ONE
BLOCK = {"type": "text", "text": "a"}
CALL = {"function": {"name": "f", "arguments": "{}"}}
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 20}
SCHEMA = {"type": "object", "properties": keyed(40, {"type": "string", "description": words(12)})}
COMPLETE, HEALTH = "/tokenloom.v1.GenerateService/Complete", "/grpc.health.v1.Health/Check"
SLOW_UPLOAD = {"prompt": "Hi", "user": "x" * FULL}

ROWS: dict[str, Row] = {
    "head: 20 MiB of small headers": raw(lambda: head(end=b"a: b\r\n" * (3 * MIB))),
    "head: 2,000 of 120 KiB, unfinished": raw(
        lambda: head(end=b"a: " + b"b" * 120_000), 2000, False
    ),
    "head: a million pipelined, unread": raw(lambda: head(path="/ui") * MIB, reads=False),
    "upload: 60 to /health": raw(
        lambda: head("GET", "/health", f"Content-Length: {8 * MIB}") + bytes(FULL), 60
    ),
    "upload: 60 unfinished": raw(lambda: posted(COMPLETIONS, SLOW_UPLOAD)[:-1], 60, False),
    "upload: one-byte chunks": raw(
        lambda: head("GET", "/health", "Transfer-Encoding: chunked") + b"1\r\na\r\n" * MIB
    ),
    "json: empty prompts": post(COMPLETIONS, lambda: {"prompt": [[]] * (FULL // 3)}),
    "json: logit_bias of strings": post(
        COMPLETIONS, lambda: {"prompt": "a", "logit_bias": keyed(250_000, "x")}
    ),
    "json: metadata of numbers": post(
        "/v1/responses", lambda: {"input": "a", "metadata": keyed(4096, 1)}
    ),
    "json: metadata, sent back": post(
        "/v1/responses",
        lambda: {"input": "a", "metadata": keyed(4096, "aé" * 600), "stream": True} | ONE,
    ),
    "json: unknown structured_outputs": post(
        CHAT, lambda: {"messages": HI, "structured_outputs": keyed(250_000, 1)}
    ),
    "json: 250 unknown fields": post(
        CHAT, lambda: {"messages": HI} | {f"repetition_of_tokens_{n}": 1 for n in range(250)} | ONE
    ),
    "json: 64 KiB of blocks": post(
        "/v1/messages",
        lambda: {"messages": [{"role": "user", "content": [{"type": "thinking"}] * 3200}]} | ONE,
    ),
    "json: floats in a tool": post(
        CHAT, lambda: {"messages": HI, "tools": [tool({"enum": [1.234567e-300] * 520_000})]}
    ),
    "json: long integers in a tool": post(
        CHAT, lambda: {"messages": HI, "tools": [tool({"enum": [10**4000] * 2000})]}
    ),
    "json: stop strings": post(COMPLETIONS, lambda: {"prompt": "a", "stop": ["ab"] * 520_000}),
    "json: schema in a string": post(
        "/generate",
        lambda: {
            "inputs": "a",
            "parameters": {"grammar": {"type": "json", "value": "[" + "[]," * (FULL // 3) + "1]"}},
        },
    ),
    "json: content blocks": post(
        "/v1/messages", lambda: {"messages": [{"role": "user", "content": [BLOCK] * 100_000}]}
    ),
    "json: past tool calls": post(
        CHAT, lambda: {"messages": [{"role": "assistant", "tool_calls": [CALL] * 60_000}]}
    ),
    "json: 256 tools": post(
        CHAT,
        lambda: (
            {
                "messages": HI,
                "tools": [tool(SCHEMA, f"f{n}") for n in range(256)],
                "tool_choice": "none",
            }
            | ONE
        ),
    ),
    "input: a million ids": post(COMPLETIONS, lambda: {"prompt": [200] * 2**20} | CUT),
    "input: 8 MiB with an emoji": post(
        CHAT, lambda: {"messages": [{"role": "user", "content": "🦊" + "x" * FULL}]}
    ),
    "input: eight 2.6 MB prompts": post(COMPLETIONS, lambda: {"prompt": words(650_000)}, at_once=8),
    "input: 30 refused in turn, by a worker": post(
        COMPLETIONS, lambda: {"prompt": "x" * FULL, "top_p": 7}, rounds=30
    ),
    "input: 30 refused in turn, by pydantic": post(
        COMPLETIONS, lambda: {"prompt": "x" * FULL, "top_p": "a"}, rounds=30
    ),
    "input: 128 copies of 120,000 ids": post(
        COMPLETIONS, lambda: {"prompt": [5] * 120_000, "n": 128} | CUT
    ),
    "input: 128 prompts, one long regex": post(
        COMPLETIONS, lambda: {"prompt": ["a"] * 128, "regex": "a" * (FULL - 512)}
    ),
    "tokenize: 8 MiB of words": post("/v1/tokenize", lambda: {"prompt": words(FULL // 4)}),
    "tokenize: 8 MiB of digits": post("/v1/tokenize", lambda: {"prompt": "1" * FULL}),
    "tokenize: TGI's spans": post("/tokenize", lambda: {"inputs": words(260_000)}),
    "detokenize: 8 MiB, three at a time": post(
        "/v1/detokenize", lambda: {"tokens": [300] * (FULL // 4)}, 3, 2
    ),
    "grammar: a worker's first": post(
        CHAT, lambda: {"messages": HI, "response_format": {"type": "json_object"}, "max_tokens": 5}
    ),
    "embeddings: 2,048 of 64 ids": post("/v1/embeddings", lambda: {"input": [[300] * 64] * 2048}),
    "reply: 128 x 2,000 x 21 logprobs": post(COMPLETIONS, lambda: scored(2000, n=128)),
    "reply: 128 x 1,550 x 21 logprobs": post(COMPLETIONS, lambda: scored(1550, n=128)),
    "reply: the same, streamed": post(COMPLETIONS, lambda: scored(1550, n=128, stream=True)),
    "reply: the same, unread": raw(
        lambda: posted(COMPLETIONS, scored(1550, n=128, stream=True)), reads=False
    ),
    "reply: chat logprobs": post(
        CHAT, lambda: {"messages": HI, "logprobs": True, "top_logprobs": 20, "n": 4} | TOP
    ),
    "reply: Responses' logprobs, streamed": post(
        "/v1/responses", lambda: {"input": "Hi", "stream": True} | LOGPROBS | TOP
    ),
    "reply: TGI's best_of": post(
        "/generate",
        lambda: {
            "inputs": words(2000),
            "parameters": {
                "best_of": 16,
                "do_sample": True,
                "top_n_tokens": 20,
                "decoder_input_details": True,
                "max_new_tokens": 500,
            },
        },
    ),
    "grpc: empty messages": call(COMPLETE, lambda: field(1, field(4, b"\n\0" * (FULL // 2)))),
    "grpc: empty stop strings": call(
        COMPLETE, lambda: field(1, field(2, b"a") + field(5, b"b\0" * 1_000_000))
    ),
    "grpc: 8 million ids": call(COMPLETE, lambda: field(1, field(3, field(1, b"\5" * FULL)))),
    "grpc: a million ids": call(COMPLETE, lambda: field(1, field(3, field(1, b"\5" * MIB)))),
    "grpc: 31 MiB": call(COMPLETE, lambda: complete(spec("x" * 31 * MIB))),
    "grpc: 300 MiB": call(COMPLETE, lambda: field(1, bytes(300 * MIB))),
    "grpc: 300 MiB in gzip, no key": call(
        HEALTH, lambda: field(2, bytes(300 * MIB)), "", compression=grpc.Compression.Gzip
    ),
    "grpc: 20 of 31 MiB, no key": call(COMPLETE, lambda: field(1, bytes(31 * MIB)), "", 20),
    "grpc: 20 health checks of 31 MiB": call(HEALTH, lambda: field(2, bytes(31 * MIB)), "", 20),
    "grpc: Complete, 30,000 x 21 logprobs": call(
        COMPLETE,
        lambda: complete(
            pb.GenerationSpec(
                prompt=words(30_000), logprobs={"top": 20, "prompt": True}, parameters=ONE
            )
        ),
    ),
    "grpc: huge windows, unread": unread_stream(
        lambda: starts(
            32,
            pb.GenerationSpec(prompt="Hi", parameters=ENDLESS, logprobs={"top": 20}),
            window=2**32 - 1,
        )
    ),
    "grpc: a flood of Starts, unread": unread_stream(lambda: starts(10**6, spec(**ONE))),
    "grpc: a flood of 2 MiB Starts": unread_stream(lambda: starts(300, spec("x" * 2 * MIB))),
    "grpc: a flood of Updates, unread": unread_stream(lambda: updates(10**5)),
}
