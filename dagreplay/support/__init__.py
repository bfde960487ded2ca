"""What every layer needs: display, safe output, progress, signals and servers."""
