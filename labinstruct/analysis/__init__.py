"""Statistics over scores: intervals, comparisons, rankings and agreement."""
