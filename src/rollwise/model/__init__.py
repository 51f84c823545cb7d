"""Loading, chat templates, shared-prefix attention and the choice of kernels."""
