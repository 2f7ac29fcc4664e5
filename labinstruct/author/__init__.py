"""New tasks from lab videos and bench photos, by the pipeline that made the benchmark's."""
