"""The Sampler protocol and the native engine."""
