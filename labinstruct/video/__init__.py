"""Read, write and cut videos, sample their frames for a judge, and compare pictures."""
