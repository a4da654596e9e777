"""Models as data: a few kinds of block, and for each family the way from config.json to them. No torch."""
