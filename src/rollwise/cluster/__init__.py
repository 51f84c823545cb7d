"""The same Sampler and Learner, as Ray actors."""
