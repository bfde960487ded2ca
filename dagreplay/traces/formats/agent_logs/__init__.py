"""The logs that coding agents keep on disk. Only times, token counts and links are taken from them."""
