"""From a user's file to a store of token rows, and back out in a shuffled order."""
