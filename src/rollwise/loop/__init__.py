"""The one loop, and the collection of groups that feeds it."""
