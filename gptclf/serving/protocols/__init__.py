"""Each client's requests, responses and errors, translated to and from the router."""
