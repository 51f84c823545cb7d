from rollwise.cli.text import plain

__all__ = ["plain"]
