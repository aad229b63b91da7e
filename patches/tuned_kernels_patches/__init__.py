"""The built-in patches. Importing this package registers them, and imports no framework."""

from tuned_kernels_patches import torch_nn, transformers_norms

torch_nn.register()
transformers_norms.register()
