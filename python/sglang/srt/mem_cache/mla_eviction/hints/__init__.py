"""Retention hints from clients, which rank their own contexts."""
