"""Fine-tune a local judge (the student) on the verdicts of a run's judge (the teacher)."""
