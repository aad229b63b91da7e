"""The norms' Triton source."""
