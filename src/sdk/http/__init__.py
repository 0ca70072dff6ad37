"""The router answers HTTP requests, which reach it through the ASGI app or the in-process transport."""
