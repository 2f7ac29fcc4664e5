"""The one evaluator: a video's frames, a judge's verdicts, the paper's score."""
