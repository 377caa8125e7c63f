"""What a photo costs its own request, and a stream that runs meanwhile."""

import base64
import threading
import time
from itertools import pairwise

import tokenloom
from benchmarks.mesh import WORKER, quiet_cluster
from benchmarks.section import Setup, Table, figure
from harness.models.vision import SMOLVLM, picture


def first_token_seconds(client: tokenloom.Client, image: bytes, question: str) -> float:
    url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    started = time.perf_counter()
    client.chat([{"role": "user", "content": parts}], max_tokens=1).result()
    return time.perf_counter() - started


def gaps_beside(client: tokenloom.Client, image: bytes) -> tuple[float, list[float]]:
    """The time to the first token about `image`, and a running stream's gaps meanwhile."""
    stream = client.chat("Tell a long story.", max_tokens=4000, ignore_eos=True, seed=0)
    times, done = [], threading.Event()

    def read() -> None:
        for _ in stream:
            times.append(time.perf_counter())
            if done.is_set():
                break

    (reader := threading.Thread(target=read)).start()
    seconds = first_token_seconds(client, image, "What is this?")
    done.set()
    reader.join()
    stream.cancel()
    return seconds, sorted(later - earlier for earlier, later in pairwise(times))


def measure(setup: Setup) -> Table:
    size = setup.sized((1024, 768), smoke=(1024, 64))  # 13 tiles, or 5
    with quiet_cluster() as cluster:
        cluster.workers(1, SMOLVLM, command=WORKER)
        client, photo = cluster.client(), picture(0, *size)
        first_token_seconds(client, picture(2, 1024, 64), "Hi")  # a worker's first is slower
        first = first_token_seconds(client, photo, "What is this?")
        second = first_token_seconds(client, photo, "What colour is it?")
        beside, gaps = gaps_beside(client, picture(1, *size))
    figures = {
        "The first token about a new photo": f"{figure(first)} s",
        "The first token of a second question about it": f"{figure(second)} s",
        "The first token about a new photo, beside a running stream": f"{figure(beside)} s",
        "That stream's median gap": f"{1000 * gaps[len(gaps) // 2]:,.0f} ms",
        "Its longest gap": f"{1000 * gaps[-1]:,.0f} ms",
    }
    return [{"What": name, "Result": value} for name, value in figures.items()]
