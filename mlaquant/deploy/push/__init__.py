"""Publishing a checkpoint on the Hugging Face Hub, in one commit."""
