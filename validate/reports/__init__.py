"""The result of a comparison, and its JSON, JUnit, Markdown and HTML forms."""
