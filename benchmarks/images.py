"""What a photo costs its own request, and a stream that runs meanwhile.

python -m benchmarks.images
"""

import base64
import threading
import time
from itertools import pairwise

import tokenloom
from benchmarks.mesh import quiet_cluster
from harness.cluster import TOKENLOOM
from harness.vision import SMOLVLM, picture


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


def main() -> None:
    with quiet_cluster() as cluster:
        cluster.workers(1, SMOLVLM, command=[*TOKENLOOM, "worker"])
        client, photo = cluster.client(), picture(0, 1024, 768)  # 13 tiles
        for name, question in (("first", "What is this?"), ("second", "What colour is it?")):
            print(f"{name} question: {first_token_seconds(client, photo, question):.2f} s")
        seconds, gaps = gaps_beside(client, picture(1, 1024, 768))
        middle, longest = 1000 * gaps[len(gaps) // 2], 1000 * gaps[-1]
        print(f"beside a stream: {seconds:.2f} s")
        print(f"that stream's gaps: median {middle:.0f} ms, longest {longest:.0f} ms")


if __name__ == "__main__":
    main()
