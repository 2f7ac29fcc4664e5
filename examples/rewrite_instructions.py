"""Teach a language model to rewrite instructions for a frozen video model, with trl's GRPO.

After `labinstruct demo`, this runs one step in the simulated lab:

    python examples/rewrite_instructions.py runs/demo/base runs/demo/data/train runs/rewriter

For real work, change the pipeline, the judge and the language model, and raise max_steps.
"""

import sys
import tomllib
from pathlib import Path

import torch
from datasets import Dataset
from diffusers import WanImageToVideoPipeline
from trl import GRPOConfig, GRPOTrainer

from labinstruct import ChecklistReward, load_tasks
from labinstruct.sim import SimJudge

REWRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUEST = "Rewrite this lab instruction for a video model. Keep every step.\n\n{}"


def train_rewriter(video_model, data, out, judge, rewriter=REWRITER):
    tasks = load_tasks(data)
    settings = tomllib.loads(Path(video_model, "generation.toml").read_text())
    pipeline = WanImageToVideoPipeline.from_pretrained(video_model)
    pipeline.set_progress_bar_config(disable=True)

    def generate(task, instruction):
        return pipeline(
            image=task.photo(),
            prompt=instruction,
            height=settings["height"],
            width=settings["width"],
            num_frames=settings["frames"][task.level],
            num_inference_steps=settings["steps"],
            guidance_scale=settings["guidance"],
            max_sequence_length=settings["text_tokens"],
            # With the same noise, a group's videos differ by their instructions alone.
            generator=torch.Generator().manual_seed(0),
        ).frames[0]

    rows = [
        {
            "task_id": task.id,
            "prompt": [{"role": "user", "content": REQUEST.format(task.instruction)}],
        }
        for task in tasks
    ]
    trainer = GRPOTrainer(
        model=rewriter,
        reward_funcs=ChecklistReward(judge, dense=0.1).for_trl(
            tasks, generate, fps=settings["fps"]
        ),
        train_dataset=Dataset.from_list(rows),
        args=GRPOConfig(
            output_dir=str(out),
            max_steps=1,
            num_generations=4,
            per_device_train_batch_size=8,
            max_completion_length=24,
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    trainer.model.save_pretrained(out)
    return trainer


if __name__ == "__main__":
    train_rewriter(*sys.argv[1:], judge=SimJudge())
