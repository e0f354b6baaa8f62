"""The Ray Serve router."""
