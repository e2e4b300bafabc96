"""The benchmark: twopool and its peers, in turns, on one private broker. Run `scripts/bench`."""
