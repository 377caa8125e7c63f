"""Prints an answer through OpenAI's client, and goes on at the next gateway if its stream breaks.

python resume.py MODEL PROMPT URL...
"""

import itertools
import json
import os
import sys
import time

import httpx2
import openai

MAX_FAILURES = 20  # in a row

model, prompt, *gateways = sys.argv[1:]
key = os.environ.get("OPENAI_API_KEY", "none")
clients = [openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) for url in gateways]
headers, failures = {"x-tokenloom-resumable": "true"}, 0

for client in itertools.cycle(clients):
    try:
        # The client's own chunks leave the ids out, so this reads the lines.
        with client.chat.completions.with_streaming_response.create(
            model=model,
            messages=[{"role": "user", "content": prompt}],
            stream=True,
            extra_headers=headers,
        ) as response:
            for line in response.iter_lines():
                field, _, value = line.partition(": ")
                if field == "data":
                    data = value
                elif field == "id":  # an event's last line
                    if data == "[DONE]":
                        sys.exit()
                    if error := (chunk := json.loads(data)).get("error"):
                        raise ConnectionError(error["message"])
                    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
                    headers["Last-Event-ID"], failures = value, 0
    except (
        ConnectionError,
        httpx2.TransportError,
        openai.APIConnectionError,
        openai.InternalServerError,
        openai.RateLimitError,
    ):
        if (failures := failures + 1) == MAX_FAILURES:
            raise
        time.sleep(0.1 * (failures - 1))
