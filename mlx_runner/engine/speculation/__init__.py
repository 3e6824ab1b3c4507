"""Speculation: guess the next few tokens, and have one forward pass check them all.

Tokens are still drawn one by one from the model's own logits. A draft only supplies those logits
early, for as long as it turns out to be what is drawn. So it cannot change a reply.
"""
