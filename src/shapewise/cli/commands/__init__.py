"""One module a command, each with `add_options(parser)` and `run(options)`."""
