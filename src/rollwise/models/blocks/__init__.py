"""The parts that a family builds its fused layers from. They compute with transformers' own modules and weights."""
