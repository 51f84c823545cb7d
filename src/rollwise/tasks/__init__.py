"""Data, reward functions and graders. Text only."""
