"""The reward for other people's trainers: in their process, or over HTTP."""
