"""What is told of a test run, in sections that the terminal, the Markdown and the page draw."""
