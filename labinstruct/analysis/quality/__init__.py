"""Measures of general video quality that need no judge: consistency, flicker and motion."""
