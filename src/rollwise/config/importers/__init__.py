"""Reads other trainers' settings files."""
