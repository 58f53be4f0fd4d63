"""What the benchmark scripts share, and the tests borrow."""
