"""Weight formats: how a frozen weight is read, held and multiplied."""
