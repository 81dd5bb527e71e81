"""Distils a small DFlash drafter from a Llama- or Qwen-style target."""
