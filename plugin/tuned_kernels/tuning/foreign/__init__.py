"""The kernels of other libraries: their autotuners and their compiles."""
