"""What a run hands back: its state and its result."""
