"""A model's sizes and costs from its config alone, with no GPU."""
