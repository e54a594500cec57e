"""Secure aggregation: secret shares, and the parties that add them."""
