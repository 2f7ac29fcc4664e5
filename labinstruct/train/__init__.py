"""Fine-tuning on the evaluator's score."""
