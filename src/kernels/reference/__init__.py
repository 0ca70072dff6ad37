"""The back end in plain torch: the readable specification, and the fallback for any device."""
