"""vLLM's and SGLang's routes for token ids, as their source has them, over a scripted model."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.cluster import free_port
from harness.models import vocabulary
from harness.models.vocabulary import END_OF_TURN, byte_ids

CONTEXT = 4096
_CUE = [vocabulary.ID["<|im_start|>"], *byte_ids("assistant")]
_PADDED_ROWS = len(vocabulary.TOKENS) + 9


def answer_ids(text):
    return [
        *vocabulary.sentencepiece_like().encode(text, add_special_tokens=False).ids,
        END_OF_TURN,
    ]


class ScriptedIdEngine:
    """Its model wishes for `answer`, place by place. Failing that it takes the lowest id it may."""

    def __init__(self, kind, model, root=None):
        self.kind, self.model, self.root = kind, model, root or model
        self.tokenizer = vocabulary.sentencepiece_like()
        self.system_prompt = ""
        self.returns_ids = True
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._changed = threading.Condition()
        self.reset()
        self.start()

    def reset(self, answer="Hello."):
        self.answer = answer_ids(answer) if isinstance(answer, str) else answer
        self.seen, self.refusals = [], []
        self.speculates = False
        self.queue = lambda body: None  # a request waits in this
        self.halt_at(None)

    def halt_at(self, position):
        """No answer gets more than this many tokens, until the next call."""
        with self._changed:
            self._halt_at = position
            self._changed.notify_all()

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.engine, self._server.sockets, self._server.alive = self, set(), True
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        """As a kill would."""
        self._server.alive = False
        self._server.shutdown()
        self._server.socket.close()
        for connection in list(self._server.sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.halt_at(None)

    def listing(self):
        entry = {"id": self.model, "owned_by": self.kind, "root": self.root}
        return {"object": "list", "data": [entry | {"max_model_len": CONTEXT}]}

    def tokenize(self, body):
        text = body.get("prompt")
        if turns := body.get("messages"):
            said = (f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in turns)
            text = f"<s>{self.system_prompt}{''.join(said)}<|im_start|>assistant"
        special = body.get("add_special_tokens", not turns)
        ids = self.tokenizer.encode(text, add_special_tokens=special).ids
        return {"tokens": ids, "count": len(ids), "max_model_len": CONTEXT}

    def detokenize(self, body):
        skips = self.kind == "sglang" and body.get("skip_special_tokens", True)
        text = self.tokenizer.decode(body["tokens"], skip_special_tokens=skips)
        return {"text" if self.kind == "sglang" else "prompt": text}

    def chat(self, body):
        return [{"choices": [{"delta": {"content": "In text."}, "finish_reason": "stop"}]}]

    def problem_with(self, body):
        if not isinstance(body.get("prompt"), list):
            return "prompt is not valid"
        if self.kind == "vllm" and self.speculates and body.get("logit_bias"):
            return "min_p and logit_bias are not supported with speculative decoding"
        room = CONTEXT - ((64 if self.speculates else 6) if self.kind == "sglang" else 0)
        if len(body["prompt"]) + body.get("max_tokens", 16) > room:
            return f"This model's maximum context length is {CONTEXT} tokens"
        if not 0 < body.get("top_p", 1) <= 1:
            return "top_p must be in (0, 1]"
        if self.kind == "sglang" and body.get("top_k") == 0:
            return "top_k must be -1 (disable) or at least 1"
        return ""

    def chunks(self, body):
        prompt, bias = body["prompt"], body.get("logit_bias") or {}
        cues = (i + len(_CUE) for i in range(len(prompt)) if prompt[i : i + len(_CUE)] == _CUE)
        begun = len(prompt) - max(cues, default=len(prompt))
        allowed = body.get("allowed_token_ids") if self.kind == "vllm" else None
        waiting = []
        self.queue(body)
        for count in range(1, body["max_tokens"] + 1):
            position = begun + count - 1
            with self._changed:
                self._changed.wait_for(lambda at=position: not self._is_halted(at))
            wish = self.answer[min(position, len(self.answer) - 1)]
            logits = {
                id_: 10 * (id_ == wish) + bias.get(str(id_), 0) for id_ in range(_PADDED_ROWS)
            }
            waiting.append(id_ := max(allowed or logits, key=logits.get))
            reason = "length" if count == body["max_tokens"] else None
            reason = "stop" if id_ in body.get("stop_token_ids", ()) else reason
            # Under load, both engines put several tokens into a chunk.
            if reason or len(waiting) == 2 or self._is_halted(position + 1):
                yield {"choices": [self._choice(body, waiting, reason)]}
                waiting = []
            if reason:
                break
        details = {"prompt_tokens_details": {"cached_tokens": 2}}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count} | details
        yield {"choices": [], "usage": usage}

    def _is_halted(self, position):
        return self._halt_at is not None and position >= self._halt_at

    def _choice(self, body, ids, reason):
        choice = {"index": 0, "text": "not to be read", "logprobs": None, "finish_reason": reason}
        choice["token_ids"] = ids if body.get("return_token_ids") and self.returns_ids else None
        if body.get("logprobs") is not None:
            by_id = self.kind == "vllm" and body.get("return_tokens_as_token_ids")
            spell = "token_id:{}".format if by_id else lambda id_: self.tokenizer.decode([id_])
            names, others = list(map(spell, ids)), map(spell, range(body["logprobs"] - 1))
            unlikely = dict.fromkeys(others, -10.5)
            choice["logprobs"] = {
                "tokens": names,
                "token_logprobs": [-0.5] * len(ids),
                "top_logprobs": [unlikely | {name: -0.5} for name in names],
            }
        return choice


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        self.server.sockets.add(self.connection)
        with suppress(OSError):
            if self.server.alive:
                super().handle()
        self.server.sockets.discard(self.connection)

    def do_GET(self):
        found = self.path == "/v1/models"
        self._reply(*(200, self.server.engine.listing()) if found else (404, {"detail": "none"}))

    def do_POST(self):
        engine = self.server.engine
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path in ("/tokenize", "/detokenize"):
            self._reply(200, getattr(engine, self.path[1:])(body))
        elif self.path not in ("/v1/completions", "/v1/chat/completions"):
            self._reply(404, {"detail": "Not Found"})
        elif body.get("messages"):
            self._stream(engine.chat(body))
        elif problem := engine.problem_with(body):
            self._reply(400, {"error": {"message": problem, "code": 400}})
        elif engine.refusals:
            self._reply(engine.refusals.pop(), {"error": {"message": "scripted refusal"}})
        else:
            engine.seen.append(body)
            self._stream(engine.chunks(body))

    def _reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def _stream(self, chunks):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")
