"""Videos: held in memory, written as MP4, and sampled for a judge."""
