"""Results as Markdown and JUnit, and the words that they share with the terminal."""
