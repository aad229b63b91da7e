"""Recognise a norm by what it computes: `reading` its code, then `probing` it under `watching`, to `swap` it."""
