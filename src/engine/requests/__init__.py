"""What a request asks for, how its caller follows it, and how it is admitted."""
