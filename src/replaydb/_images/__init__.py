"""Camera frames: their lossy codecs, and scaling."""
