"""An HTTP server for Ollama's and OpenAI's clients. It generates through the public API only."""
