"""A GPU that holds no data, under which vLLM's real CUDA platform, worker and runner start up.

Its tensors have shapes, addresses and lifetimes, and its kernels only log their arguments.
Only compiled code and device queries are replaced. `process.on_gpu` is the way in.
"""
