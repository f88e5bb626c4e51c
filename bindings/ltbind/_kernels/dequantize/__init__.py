"""Widens quantised values, and applies their scales."""
