"""A server model behind an OpenAI-compatible endpoint, in real time."""
