"""What the kernels share: tiles, activations, partial sums and the launch itself."""
