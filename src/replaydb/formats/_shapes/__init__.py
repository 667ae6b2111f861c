"""The five shapes of file, and the one reader that turns them into blocks."""
