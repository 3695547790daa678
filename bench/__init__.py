"""The benchmark, and the tools with which it and the tests verify kernels. None of this is installed."""
