"""What a repository on the Hub holds: the files, the card and the manifest. No network here."""
