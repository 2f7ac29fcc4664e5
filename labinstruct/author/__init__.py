"""Draft new tasks from lab videos and photos, with the stages that the benchmark's authors used.

`pipeline` is the entry point. It takes what `inputs` read, runs the `stages` of each task, assigns
the tasks to train or dev (`splitting`), and writes the data folders (`publishing`).
"""
