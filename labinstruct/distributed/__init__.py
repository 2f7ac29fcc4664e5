"""The processes of a job: dividing work, exchanging results, and sharding weights."""
