"""The local judge against one whole prompt per question, on a Level 1 video.

python benchmarks/local_judge.py [MODEL]
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from inputs import write_tasks, write_video
from transformers import AutoModelForImageTextToText, AutoProcessor

from labinstruct import LocalJudge
from labinstruct.reward.judges import prompt
from labinstruct.reward.verdicts import Verdict
from labinstruct.video.sampling import Frames, sample


class PromptPerQuestion:
    def __init__(self, name: str) -> None:
        self.processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def answer(self, frames: Frames, question: str) -> tuple[float, Verdict]:
        rules = prompt.RULES.format(count=len(frames.jpegs), fps=frames.fps)
        text = f"{prompt.ROLE}\n{rules}\n{prompt.ONE_QUESTION.format(question=question)}"
        content = [*[{"type": "image"}] * len(frames.jpegs), {"type": "text", "text": text}]
        chat = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = self.processor(text=chat, images=[frames.images()], return_tensors="pt")
        logits = self.model(**inputs, logits_to_keep=1).logits[0, -1]
        shares = torch.stack([logits[self.first_tokens(word)].logsumexp(0) for word in Verdict])
        return max(zip(shares.softmax(0).tolist(), Verdict, strict=True))

    def first_tokens(self, word: str) -> list[int]:
        forms = [space + form for space in ("", " ") for form in (word, word.capitalize())]
        encoded = self.processor.tokenizer(forms, add_special_tokens=False).input_ids
        return sorted({tokens[0] for tokens in encoded})


def main(name: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> None:
    with TemporaryDirectory() as folder:
        task = write_tasks(Path(folder), 3)[0]
        frames = sample(write_video(Path(folder, "video.mp4"), task.level))
    judge, baseline = LocalJudge(name, device="cpu"), PromptPerQuestion(name)

    started = time.process_time()
    ours = judge.answer(task, frames)
    between = time.process_time()
    theirs = [baseline.answer(frames, item.question) for item in task.checklist]
    speed_up = (time.process_time() - between) / (between - started)

    pairs = list(zip(ours, theirs, strict=True))
    same = sum(answer.verdict is verdict for answer, (_, verdict) in pairs)
    gap = max(abs((answer.confidence or 0) - share) for answer, (share, _) in pairs)
    print(f"{speed_up:.1f} times faster; {same} of {len(pairs)} verdicts equal, within {gap:.0e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
