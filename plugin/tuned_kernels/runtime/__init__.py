"""The device, compiling and launching, row layouts, and the private names of torch and Triton."""
