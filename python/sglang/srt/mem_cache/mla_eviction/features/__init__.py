"""Connects each feature to a running server: its status, switch, gauges and log lines.

The features' own logic is in the folders beside this one, none of which imports it.
"""
