"""RMSNorm, LayerNorm and the L2 norm, with a fused residual add or gate."""
