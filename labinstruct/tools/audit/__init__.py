"""Test a judge on reference clips that are corrupted in known ways."""
