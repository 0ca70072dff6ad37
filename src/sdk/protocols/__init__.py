"""Protocols translate HTTP bodies to requests, and results to bodies and events. They do no I/O."""
