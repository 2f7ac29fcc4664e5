"""The built-in model families. Each file holds one family's spec, code and model card snippet.

In tensor shapes, B counts videos, and C, T, H and W are the latents' channels, frames, height
and width.
"""
