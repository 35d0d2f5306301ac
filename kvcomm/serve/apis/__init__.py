"""The APIs that clients speak. Each translates its body to a chat completion's, and the replies back."""
