"""Distil the simulated judge into SmolVLM-256M, and print its agreement before and after.

python benchmarks/distilled_judge.py DEMO OUT

The model gets its frames at 256 pixels rather than 512, which a CPU reads four times as quickly.
The simulated lab's have 128.
"""

import sys
from pathlib import Path

from transformers import AutoModelForImageTextToText, AutoProcessor

from labinstruct.cli import main

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 256

if __name__ == "__main__":
    demo, out = sys.argv[1], Path(sys.argv[2])
    processor = AutoProcessor.from_pretrained(MODEL)
    processor.image_processor.size = {"longest_edge": SIDE}
    processor.image_processor.max_image_size = {"longest_edge": SIDE}
    processor.image_seq_len = (SIDE // 64) ** 2
    processor.save_pretrained(out / "base")
    AutoModelForImageTextToText.from_pretrained(MODEL).save_pretrained(out / "base")
    places = [demo, "--out", str(out / "judge"), "--model", str(out / "base")]
    sys.exit(main(["distill", *places, "--limit", "150", "--batch-size", "2"]))
