"""One module for each subcommand of `mmdit`, each with a `run` that takes its flags."""
