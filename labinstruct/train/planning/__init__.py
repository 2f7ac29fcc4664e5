"""What a run will cost, found before it is paid for: the dry run and the smoke run."""
