"""What the commands run, and what they run it on: an engine in a child process, or a server."""
