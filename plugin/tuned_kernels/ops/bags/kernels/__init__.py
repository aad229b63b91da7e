"""The bags' Triton source."""
