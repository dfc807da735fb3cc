"""One module per command. Its function of the same name calls the command's stages in order."""
