"""Between text and tokens: tokenizers, chat templates, and reading a reply as it streams."""
