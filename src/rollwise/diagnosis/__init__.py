"""Verdicts, findings and reports, from records and never from a model."""
