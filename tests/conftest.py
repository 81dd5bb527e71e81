def pytest_addoption(parser):
    """For tests/e2e. They are here because pytest reads no deeper conftest before its options."""
    add = parser.getgroup("ddtree", "the pair that tests/e2e runs").addoption
    add("--target", help="a folder or Hub name; by default a miniature")
    add("--drafter", help="its DFlash drafter")
    add("--budget", type=int, default=15, help="num_speculative_tokens")
    add("--engine-args", default="{}", help="more arguments of LLM, as JSON")
    add("--min-acceptance", type=float, default=1.5, help="tokens a step that greedy must reach")
    add("--near-tie", type=float, default=0.5, help="the logit gap that 16-bit rounding may flip")
