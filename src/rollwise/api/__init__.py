"""Builds the parts from a Config, for the commands and for Python callers."""
