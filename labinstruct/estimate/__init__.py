"""Estimate a run's cost before it starts, by a dry run or by a smoke run."""
