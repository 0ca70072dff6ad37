"""The step loop, the scheduler and what they need. Importing this package does not import torch."""
