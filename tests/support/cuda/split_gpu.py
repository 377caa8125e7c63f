"""Prints the tokens that the GPU path samples, whole and then on two ranks, in the interpreter.

It needs a process of its own, because torch.distributed keeps one group for each.
"""

from harness.engine import all_outputs, on_device
from harness.models.checkpoints import save_checkpoint, served, tiny_model, weights_of
from tests.support.cuda.gpu import DEVICE
from tokenloom_worker.engine.outputs import Sampled
from tokenloom_worker.engine.sampling.device_readout import DeviceRunner
from tokenloom_worker.engine.sequence import SamplingParams, Sequence
from tokenloom_worker.loading.backends import on_gpu
from tokenloom_worker.loading.placement import Placement
from tokenloom_worker.ranks.start import start_ranks


def new_model():
    return tiny_model(hidden_size=102, num_hidden_layers=1)


def build(ranks):
    return on_gpu.build(weights_of(new_model()), 64, 16, DEVICE, ranks), DEVICE


def main(folder):
    on_cpu = served(save_checkpoint(folder, new_model()))
    for count in (1, 2):
        graph = start_ranks(count, DEVICE, lambda ranks: build(ranks)[0], build)
        assert graph.ranks.everywhere(on_gpu.free_bytes, graph, Placement(DEVICE)) > 0
        graph.allocate_cache(4)
        runner = DeviceRunner(graph, on_cpu.info.vocab_size)
        model = on_device(on_cpu, graph, runner, cache_blocks=4)
        sequence = Sequence(
            range(5, 12), SamplingParams(max_tokens=4, temperature=1, seed=2), credit=9
        )
        (outputs,) = all_outputs(model, [sequence], step_tokens=16)
        print([output.token_id for output in outputs if isinstance(output, Sampled)], flush=True)
