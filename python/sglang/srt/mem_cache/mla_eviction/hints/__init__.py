"""Retention hints, with which clients say how long to keep their own contexts."""
