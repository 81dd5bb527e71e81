"""Checks and times every kernel on this machine's GPU: `python -m benchmarks.gpu_check`.

It runs from a bare checkout with torch and Triton. A section is a function of a `Rig` and a
`Report`, listed in `__main__.py`.
"""
