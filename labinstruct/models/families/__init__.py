"""The open models, one file for each family."""
