"""An engine's checkpoints and copies, and what closing or dropping it saves."""
