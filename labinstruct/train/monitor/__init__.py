"""What a run shows of itself: metrics, W&B, the second judge, and signs of collapse."""
