"""Engines in child processes, and made-up models and inputs to run in them. All of it is private.

The commands, the benchmarks and the tests share it. `attention_cases` needs only torch, and `child`
neither torch nor vLLM.
"""
