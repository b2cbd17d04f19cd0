"""From users' files to the sequences of each step."""
