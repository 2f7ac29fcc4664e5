"""Draft new tasks from lab videos, photos and tables, or from nothing.

`pipeline` is the entry point. It takes what `inputs` read and what `benches` planned, runs the
`stages` of each task, drops leaks and duplicates (`screening`), assigns the tasks to train or dev
(`splitting`), and writes the data folders (`publishing`). `dry_run` estimates the cost of that.
Before it, `cuts` can make the table of inputs. After it, `review` records a person's decisions.
"""
