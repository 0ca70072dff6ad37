"""Vision encoders, and how each family turns an image into patches and tokens."""
