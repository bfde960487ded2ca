"""Searches GPU types and layouts for the cheapest that carry a load."""
