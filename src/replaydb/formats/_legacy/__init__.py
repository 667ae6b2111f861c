"""The files of the five research buffers."""
