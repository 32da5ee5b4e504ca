"""Pictures, video and audio: how many placeholders one takes, and how it becomes tensors."""
