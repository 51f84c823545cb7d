"""Builds the parts from a Config, for the commands and for Python callers."""

import os

# Page faults on fresh tensors take a large share of a step on a CPU. torch reads this when it first allocates.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
