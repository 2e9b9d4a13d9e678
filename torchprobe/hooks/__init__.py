"""Everything that patches torch: step inference, `instrument` and `annotate`."""
