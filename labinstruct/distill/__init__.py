"""A local judge, fine-tuned on the verdicts that a run has paid for."""
