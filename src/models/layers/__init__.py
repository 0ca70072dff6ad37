"""Architectures share these layers. Each function records the ops for one tensor parallel rank's part of a layer."""
