"""The asyncio driver: prompts, HTTP and streams."""
