"""Statistics over scores: comparisons, rankings and agreement. `report` makes their tables."""
