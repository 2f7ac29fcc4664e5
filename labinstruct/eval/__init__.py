"""Benchmark runs: generate, judge, score and report."""
