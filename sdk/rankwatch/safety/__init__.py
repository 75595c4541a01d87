"""What keeps our errors, the user's secrets and our patches from doing harm."""
