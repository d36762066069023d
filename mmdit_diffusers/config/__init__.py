"""What the user asked for. Nothing here imports torch, so that `mmdit --help` stays quick."""
