"""The engine's threads, its step loop and what they need. Importing this package does not import torch."""
