"""`python -m twopool`."""

from twopool.cli.main import main

main(prog_name="twopool")
