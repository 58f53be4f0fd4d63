"""Decides when a new context may enter a full cache."""
