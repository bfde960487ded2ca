"""Figures, the HTML report, and exports to other tools."""
