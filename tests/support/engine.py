"""The real engine around a served model, with no gRPC."""

from queue import SimpleQueue

from tokenloom_worker.engine.block_pool import BlockPool
from tokenloom_worker.engine.loop import Dropped, Engine, Read, Sampled
from tokenloom_worker.engine.scheduler import Scheduler


def run_together(model, sequences, blocks=None, step_tokens=24):
    """Runs them to their ends, in small chunks. Returns each one's last output."""
    events, last = SimpleQueue(), {}
    pool = BlockPool(blocks or model.cache_blocks)
    scheduler = Scheduler(pool, len(sequences), step_tokens, model.shares_prefixes)
    engine = Engine(model.network, scheduler, model.info.vocab_size, events.put, events.put)
    remaining = {s: s.rules.max_tokens - s.generated for s in sequences}
    for sequence in sequences:
        engine.add(sequence)
    while len(last) < len(sequences):
        if isinstance(outputs := events.get(), Exception):
            raise outputs
        for sequence, output in outputs:
            remaining[sequence] -= isinstance(output, Sampled)
            done = isinstance(output, Sampled) and not remaining[sequence]
            if done or isinstance(output, Read | Dropped):
                last[sequence] = output
    engine.stop()
    return [last[sequence] for sequence in sequences]
