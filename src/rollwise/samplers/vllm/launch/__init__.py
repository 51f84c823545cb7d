"""The vLLM server that rollwise starts when `sampling.urls` is empty."""
