"""The end of the warm-up, at which all ranks adopt the same configs."""
