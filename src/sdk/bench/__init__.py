"""Workloads, their timing, and the limit that the machine sets."""
