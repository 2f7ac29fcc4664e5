"""Divide work among the processes of a job, exchange their results, and shard weights."""
