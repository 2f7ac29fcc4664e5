"""Test a judge on reference clips that are spoiled in known ways."""
