"""Distils a small DFlash, DSpark or EAGLE-3 drafter from a Llama- or Qwen-style target."""
