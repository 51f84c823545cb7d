"""One function for each kind of fault. Each takes a Case and returns a Finding, or None."""
