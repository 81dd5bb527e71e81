"""Building and walking draft trees. Needs torch and Triton, never vLLM."""
