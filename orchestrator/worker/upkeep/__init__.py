"""Duties that every worker carries out beside its jobs, one in each file."""
