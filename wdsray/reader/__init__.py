"""A `ReadRequest` goes in, and `BatchResult`s come out. No Ray."""
