"""What the weights are, where they are, and every change to them."""
