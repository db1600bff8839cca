"""The figures. Each module but `style`, `heatmaps` and `plots` says what to draw for one topic."""
