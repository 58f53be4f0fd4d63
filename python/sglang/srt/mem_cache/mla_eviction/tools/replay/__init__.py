"""Drives SGLang's real tree with no model. The server never imports it."""
