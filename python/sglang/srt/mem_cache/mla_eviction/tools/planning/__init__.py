"""`plan`: what a node holds under each layout, and which layout to run."""
