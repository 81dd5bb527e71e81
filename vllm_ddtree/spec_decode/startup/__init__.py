"""Before the first step: the method's config, what is refused or degraded, and warm-up."""
