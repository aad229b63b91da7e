"""The bags' launchers."""
