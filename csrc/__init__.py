"""CUDA and C++ sources, built at first use."""
