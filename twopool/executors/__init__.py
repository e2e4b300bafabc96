"""Where the user's code runs: in this process, or in handler processes."""
