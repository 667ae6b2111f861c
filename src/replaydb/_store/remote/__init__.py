"""Stores under a URL, and mirrors."""
