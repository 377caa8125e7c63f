"""What --quantize costs in perplexity, on Python's manual or on a text file.

python -m benchmarks.perplexity [MODEL] [--text FILE]
"""

import argparse
from pathlib import Path

from harness.checkpoints import served
from harness.cluster import SMOLLM
from harness.perplexity import PYTHON_MANUAL, perplexity

TOKENS = 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--text", type=Path)
    options = parser.parse_args()
    text = options.text.read_text() if options.text else PYTHON_MANUAL
    for how in ("none", "int8", "int4"):
        print(f"{how}: {perplexity(served(options.model, quantize=how), text, TOKENS):.3f}")


if __name__ == "__main__":
    main()
