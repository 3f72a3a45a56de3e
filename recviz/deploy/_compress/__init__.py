"""`compress`: smaller tables, chosen by the loss. docs/compression.md describes the method."""
