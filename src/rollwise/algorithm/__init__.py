"""Pure functions: selection, shaping, advantages, losses and KL."""
