"""Writing a batch's input, and reading its results with OpenAI's client."""

import json

from harness.cluster import eventually

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def line(custom_id, url=COMPLETIONS, **body):
    request = {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False).encode() + b"\n"


def seeded(count, **body):
    """Each line's answer is its own, and the same whenever it is asked."""
    return b"".join(line(n, prompt=f"Line {n}", seed=n, **body) for n in range(count))


def create(client, content, endpoint=COMPLETIONS, completion_window="24h", **options):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=completion_window, **options
    )


def once(client, batch, condition, seconds=60):
    return eventually(lambda: condition(now := client.batches.retrieve(batch.id)) and now, seconds)


def ended(client, batch, seconds=60):
    last = ("completed", "failed", "expired", "cancelled")
    return once(client, batch, lambda now: now.status in last, seconds)


def results(client, batch):
    """The lines of the output file and of the error file, once the batch has ended."""
    batch = ended(client, batch)
    return [
        [json.loads(text) for text in client.files.content(id_).iter_lines()] if id_ else []
        for id_ in (batch.output_file_id, batch.error_file_id)
    ]


def texts(output):
    return [(row["custom_id"], row["response"]["body"]["choices"][0]["text"]) for row in output]
