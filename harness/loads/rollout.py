"""Rolls out new weights and a new adapter, and removes another, under load and long streams.

python -m harness.loads.rollout [MODEL]
"""

import shutil
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import yaml

from harness.cluster import SMOLLM, TOKENLOOM, Cluster, Gateway, eventually

# Each is longer than the tokens that may wait unread, so none can end before it is read.
STREAM_TOKENS = {"chat": 3000, "tuned": 400, "steady": 400, "dropped": 400}
KEPT = ("chat", "tuned", "steady")


def save_lora(base, folder, seed):
    import peft
    import torch
    import transformers

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, config).save_pretrained(folder)


def retrain(folder):
    """Overwrites the weights in place."""
    from harness.models.checkpoints import edit_weights

    edit_weights(folder, lambda weights: weights["model.norm.weight"].mul_(1.5))


def roll_out(cluster, folder):
    """`folder` holds a checkpoint in `base`. Returns how many requests each kept name answered.

    `chat` is overwritten. `tuned`, `steady` and `dropped` are adapters of `base`: the first is
    retrained, the second stays as it is, and the third is removed.
    """
    shutil.copytree(folder / "base", folder / "chat")
    for seed, name in enumerate(("tuned", "steady", "dropped")):
        save_lora(folder / "base", folder / name, seed)
    config, env = folder / "fleet.yaml", {"XDG_RUNTIME_DIR": str(folder)}

    def write(*adapters):
        models = ["chat", {"model": "base", "adapters": {name: name for name in adapters}}]
        # With no grace at all, only a departure that has no time limit lets a stream finish.
        top = {"port": 0, "grpc_port": 0, "database": "none", "grace_period": 0, "threads": 1}
        config.write_text(yaml.safe_dump(top | {"no_request_log": True, "models": models}))

    write("tuned", "steady", "dropped")
    serve = cluster.start([*TOKENLOOM, "serve", "--config", config], Gateway, env=env)
    serve.logged("tokenloom is ready", 600)
    client, api = cluster.client(serve.grpc_address), serve.openai(strict=False)

    def fingerprints():
        return [client.describe(name).model_fingerprint for name in KEPT]

    def begin_long():
        begin = partial(client.complete, "Once", seed=7, ignore_eos=True)
        return [begin(model=name, max_tokens=count) for name, count in STREAM_TOKENS.items()]

    def keep_asking(name):
        while not stop.wait(0.2):
            api.completions.create(model=name, prompt="Hi", max_tokens=2)
            answered[name] += 1

    before, expected = fingerprints(), [stream.result() for stream in begin_long()]
    streams = begin_long()  # left unread, so that they outlast the reload on any machine
    stop, answered = threading.Event(), Counter()
    with ThreadPoolExecutor(len(KEPT)) as pool:
        load = [pool.submit(keep_asking, name) for name in KEPT]
        try:
            retrain(folder / "chat")
            save_lora(folder / "base", folder / "tuned", seed=9)
            write("tuned", "steady")
            reload = cluster.start([*TOKENLOOM, "reload"], env=env)
            assert reload.process.wait(600) == 0, reload.log

            same = [old == new for old, new in zip(before, fingerprints(), strict=True)]
            assert same == [False, False, True]
            assert (
                serve.post("/v1/completions", {"model": "dropped", "prompt": "a"}).status_code
                == 404
            )
            eventually(lambda: [w["state"] for w in serve.workers()].count("draining"))
            with ThreadPoolExecutor(len(streams)) as readers:
                assert list(readers.map(lambda stream: stream.result(), streams)) == expected
            eventually(lambda: [worker["state"] for worker in serve.workers()] == ["ready"] * 2)
        finally:
            stop.set()
        for asking in load:
            asking.result()
    assert [bool(stream.moves) for stream in streams] == [
        name == "steady" for name in STREAM_TOKENS
    ]
    return answered


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    source = "".join(sys.argv[1:2]) or SMOLLM
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "model*.safetensors"])
    with tempfile.TemporaryDirectory() as scratch, Cluster() as own:
        shutil.copytree(source, Path(scratch, "base"))
        counts = roll_out(own, Path(scratch))
    print(f"No stream changed, and none of {counts.total()} requests failed")
