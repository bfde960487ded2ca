"""Run folders: writing them, summarising them, reading them back and verifying them."""
