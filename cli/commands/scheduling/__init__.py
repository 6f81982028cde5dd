"""Commands that place, explain, queue, resize, move and release instances."""
