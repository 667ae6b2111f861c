"""The buffers that hold their rows on a device: one ring of `[steps, envs]`, for torch and for JAX."""
