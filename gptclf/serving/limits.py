"""What one request may ask for."""

MAX_BODY_BYTES = 4 * 2**20
MAX_TEXTS = 1024  # a text counts once for each classifier that is asked about it
MAX_PROMPTS = 16
MAX_CONTEXT = 8192  # tokens of a prompt and its reply, if the base has room for them
