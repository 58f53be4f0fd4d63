"""Connects each feature to a running server: its status, switch, gauges and log lines.

The features' own logic is in sibling packages such as `admission`, and never imports
this package.
"""
