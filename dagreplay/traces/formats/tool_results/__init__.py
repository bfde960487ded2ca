"""The per-request results of other load generators, which `import` reads."""
