"""Triton source, and the compile-time specs that select its variants."""
