"""Results as Markdown, JUnit and HTML, and the words that they share with the terminal."""
