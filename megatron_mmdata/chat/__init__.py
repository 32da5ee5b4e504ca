"""Conversations: messages in, and out comes the rendered text with the spans that are trained on."""
