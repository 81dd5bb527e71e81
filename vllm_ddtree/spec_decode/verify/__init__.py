"""Verifying: a tree's rows, their attention, the target's picks and the walk."""
