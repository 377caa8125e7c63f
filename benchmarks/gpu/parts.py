"""One part's process: python -m benchmarks.gpu.parts NAME SCRATCH FOLDER

Each part imports its own modules, so that a missing package fails only the parts that need it.
"""

import sys
from pathlib import Path

import transformers

from benchmarks.gpu.runner import NO_CARD, is_interpreted, own_deadlines
from benchmarks.gpu.sizes import INTERPRETED, ON_A_CARD, Sizes
from tokenloom_service.findings import Fault
from tokenloom_worker.loading.placement import choose_placement


def choose_sizes() -> Sizes:
    if is_interpreted():
        return INTERPRETED
    try:
        obstacle = choose_placement(str(ON_A_CARD.device)).warning
    except Fault as fault:
        obstacle = fault.finding
    if obstacle:
        print(obstacle)
        sys.exit(NO_CARD)
    return ON_A_CARD


def check_correctness(sizes: Sizes) -> None:
    """The worker's own check. It also compiles the kernels for the later parts."""
    from tokenloom_worker.loading.gpu_check.check import check_kernels
    from tokenloom_worker.loading.gpu_check.trial import Trial

    config = sizes.config()
    trial = Trial(
        config, sizes.device, sizes.dtype, sizes.step_tokens, vocab_size=config.vocab_size
    )
    # The check gives up before this part is ended, since it can say at which stage it hung.
    finding, lack = check_kernels(
        trial, afresh=True, limit_seconds=own_deadlines()["correctness"] - 20
    )
    print(finding)
    sys.exit(bool(lack))


def main(name: str, scratch: str, folder: str) -> None:
    transformers.logging.disable_progress_bar()
    sizes = choose_sizes()
    if name == "correctness":
        check_correctness(sizes)
    elif name == "equal bits":
        from benchmarks.gpu.bits import check_equal_bits

        check_equal_bits(sizes)
    elif name == "failover":
        from benchmarks.gpu.serving import check_failover

        check_failover(Path(scratch) / "two-layers", sizes)
    else:
        from benchmarks.gpu.speed import measure_speed

        measure_speed(Path(folder), sizes, int8=name == "int8")


if __name__ == "__main__":
    main(*sys.argv[1:])
