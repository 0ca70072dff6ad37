"""One small interface (`ops`, `backend`) and its three implementations."""
