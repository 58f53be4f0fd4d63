"""Generated traffic. The order of the random draws defines each workload, so changing
it changes the figures in the docs."""
