"""The kernel interface (`ops`, `backend`) and its three implementations: reference, native and Triton."""
