"""Tokenizing conversations with any chat template, and finding the tokens that the model should learn to write.

Most templates do not mark the assistant's text, so the targets are found by experiment:

1. `rendering.py` renders the conversation, trying message formats (such as content as a string or as a list of parts)
   until the template accepts one.
2. `passages.py` renders it again with unique digit strings around each message's text, to learn where that text is.
3. `stops.py` renders small probe conversations, to learn which tokens end a reply and a tool call.
4. `spans.py` widens each reply's text to a span, from the end of the generation prompt to a stop token.
5. `encoder.py` tokenizes the whole text, and labels the tokens that lie within the spans.
"""
