"""A vLLM platform that runs the GPU model runner on a CPU."""
