"""An image's way from a message to the features that the decoder reads."""
